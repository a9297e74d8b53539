"""Real processes, which are killed, interrupted, short of disk, or several."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import bars, chain_frame

import elsewise as ew

PROGRAM, STEPS = Path(__file__).with_name("fit_program.py"), 24
FIT = ["fit", "bars.npz", "--graph", "height -> image", "--steps", str(STEPS), "--out", "model"]
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"


def fit_in(folder, *launcher, **environment):
    """The exit code, and each process's count of steps and digest of weights."""
    data = bars(120)[0]
    np.savez(folder / "bars.npz", height=data["height"], image=data["image"])
    done = subprocess.run(
        [sys.executable, *launcher, PROGRAM, *FIT],
        cwd=folder,
        env=os.environ | {"OMP_NUM_THREADS": "1"} | environment,
        capture_output=True,
        text=True,
        timeout=200,
    )
    print(done.stderr)
    reports = re.findall(r"steps (\d+) weights (\w+)", done.stdout)
    return done.returncode, [(int(steps), digest) for steps, digest in reports]


def files_in(folder):
    return {path.name for path in folder.iterdir()} - {"bars.npz"}


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    code, [report] = fit_in(tmp_path_factory.mktemp("whole"))
    assert code == 0
    return report


def test_a_fit_resumed_after_a_kill_and_ctrl_c_equals_an_uninterrupted_one(uninterrupted, tmp_path):
    total, digest = uninterrupted
    # The first stop is in the flow's stage, and the second in the editor's.
    first, second = total // 2, total - total // 2 - 1
    assert fit_in(tmp_path, STOP_AT=str(first), SIGNAL="SIGKILL") == (-signal.SIGKILL, [])
    assert files_in(tmp_path) == {"model.checkpoint"}
    assert fit_in(tmp_path, STOP_AT=str(second), SIGNAL="SIGINT") == (130, [])
    assert fit_in(tmp_path) == (0, [(total - (first - 1) - (second - 1), digest)])
    assert files_in(tmp_path) == {"model"}


def test_two_processes_end_with_the_same_weights_and_one_file(uninterrupted, tmp_path):
    code, (first, second) = fit_in(tmp_path, *TORCHRUN.split())
    assert code == 0 and first == second
    assert first[1] != uninterrupted[1], "the second process's rows had no effect"
    assert files_in(tmp_path) == {"model"} and ew.load(tmp_path / "model").sample(1)["image"].any()


DISCOVER_TOGETHER = """
import os
import numpy as np, pytest
import elsewise as ew
from elsewise.latent import network
from elsewise.simulate.latent import chain_problem
from elsewise.training.loop import TrainingLoop

network._STEPS, rank, chain = (20, 20), int(os.environ["RANK"]), chain_problem()
x, batch, rows = np.tanh(chain.x / 5), TrainingLoop._batch, []
TrainingLoop._batch = lambda self: rows.append(own := batch(self)) or own
options = {"intervened": chain.intervened, "values": chain.values, "mixing": "neural"}
with pytest.raises(ew.InputError, match="data, options or seed differ"):
    ew.discover_latent(x + rank, **options)
found = ew.discover_latent(x, **options)
np.savez(str(rank), z=found.encode(x), edges=found.edge_probabilities(), rows=rows[0].positions)
if rank == 0:
    found.save("posterior")
"""


def test_two_processes_share_the_encoder_and_one_alone_can_save_the_posterior(tmp_path):
    (tmp_path / "program.py").write_text(DISCOVER_TOGETHER)
    command = [sys.executable, *TORCHRUN.split(), "program.py"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=300)
    first, second = (np.load(tmp_path / f"{rank}.npz") for rank in range(2))
    assert not np.array_equal(first["rows"], second["rows"]), "they drew the same batch"
    assert np.array_equal(first["z"], second["z"])
    for edges in (first["edges"], ew.load(tmp_path / "posterior").edge_probabilities()):
        assert np.array_equal(edges, second["edges"])


def test_the_checkpoint_of_another_fit_is_refused_and_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("elsewise.training.checkpoint.SECONDS_BETWEEN_WRITES", 0)
    path = tmp_path / "checkpoint"
    ew.SCM("x -> m").fit(chain_frame(50), checkpoint=path)
    written = path.read_bytes()
    with pytest.raises(ew.InputError, match="not a checkpoint of this fit"):
        ew.SCM("x -> m").fit(chain_frame(50, seed=1), checkpoint=path)
    assert path.read_bytes() == written
    with pytest.raises(ew.InputError, match="Repeat that fit"):
        ew.load(path)


SAVE_PAST_A_LIMIT = """
import resource, signal, sys
import numpy as np
from elsewise.io.model_file import Saved, write_saved
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
write_saved(sys.argv[1], Saved({"type": "SCM"}, {"weights": np.ones(10_000)}))
"""


@pytest.mark.parametrize(("handling", "code"), [("SIG_IGN", 1), ("SIG_DFL", -signal.SIGXFSZ)])
def test_a_failed_write_or_a_kill_in_mid_save_leaves_the_earlier_file(
    handling, code, mixed_model, tmp_path
):
    """Past a file size limit, the kernel fails a write as a full disk does, or kills the writer."""
    mixed_model.save(path := tmp_path / "model")
    earlier = path.read_bytes()
    done = subprocess.run([sys.executable, "-B", "-c", SAVE_PAST_A_LIMIT, path, handling])
    assert done.returncode == code and path.read_bytes() == earlier
    assert code != 1 or files_in(tmp_path) == {"model"}
