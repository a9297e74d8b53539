"""Choosing a device, on a machine that is made to seem to have four GPUs."""

import pytest
import torch
from helpers import bars, chain_frame
from stand_in_gpu import GPU, stand_in_gpu

import elsewise as ew
from elsewise.training.devices import resolved_device, size_factor
from elsewise.training.distributed import Workers


@pytest.fixture
def four_gpus(monkeypatch):
    """The user has made the second one current."""
    answers = {"is_available": True, "is_initialized": True, "device_count": 4, "current_device": 1}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: pytest.fail("changed the current GPU"))
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda _: torch.zeros(1))
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "manual_seed", lambda _: None)


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_fit_uses_the_current_gpu_and_leaves_it_current(device, four_gpus):
    with stand_in_gpu():
        model = ew.SCM("height -> image", {"image": ew.mechanisms.ConditionalVAE(2)})
        model.fit(bars(40)[0][["height", "image"]], steps=2, device=device)
        assert next(model.mechanisms["image"].parameters()).device == GPU


def test_under_torchrun_each_process_has_its_gpu(four_gpus, monkeypatch):
    torchrun = {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "8", "RANK": "7", "LOCAL_RANK": "3"}
    for name, value in torchrun.items():
        monkeypatch.setenv(name, value)
    assert Workers.launched() == Workers(8, torch.device("cuda:3"))
    assert resolved_device() == torch.device("cuda:3") and Workers.launched().rank == 7
    assert Workers.launched("cpu").device == torch.device("cpu")


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("gpu", "must be 'auto' or a PyTorch device"),
        (None, "must be 'auto' or a PyTorch device"),
        ("cuda:99", "'cuda:99' is absent"),
        (torch.device("meta"), "'meta' is absent"),
        ("xla", "'xla' is absent"),
    ],
)
def test_a_bad_device_is_refused(device, message, tmp_path):
    model = ew.SCM("x -> m", {"m": ew.mechanisms.LinearGaussian()})
    with pytest.raises(ew.InputError, match=message):
        model.fit(chain_frame(50), device=device)
    ew.SCM("x", {"x": ew.mechanisms.LinearGaussian()}).fit(chain_frame(50)).save(tmp_path / "m")
    with pytest.raises(ew.InputError, match=message):
        ew.load(tmp_path / "m", device=device)


def test_the_commands_take_a_device(run):
    chain_frame(50).to_csv("rows.csv", index=False)
    fit = ("fit", "rows.csv", "--graph", "x -> m", "--out", "model")
    assert run(*fit, "--device", "cpu")[0] == 0
    for command in (
        fit,
        ("whatif", "model", "rows.csv", "--do", "x=1"),
        ("check", "model", "rows.csv"),
        ("explore", "model", "rows.csv"),
    ):
        code, _, errors = run(*command, "--device", "cuda:99")
        assert code == 2 and "'cuda:99' is absent" in errors
    assert "only with --latent" in run("discover", "rows.csv", "--device", "cpu")[2]


@pytest.mark.parametrize(("gigabytes", "factor"), [(4, 2), (16, 2), (24, 4), (48, 4), (80, 8)])
def test_sizes_grow_with_memory(gigabytes, factor):
    with stand_in_gpu(gigabytes) as gpu:
        assert (size_factor("cpu"), size_factor(gpu)) == (1, factor)


def test_the_image_mechanism_is_sized_for_the_device_of_its_fit_and_loads_on_any(tmp_path):
    with stand_in_gpu(80) as gpu:
        ew.SCM("height -> image").fit(bars(50)[0], steps=2, device=gpu).save(tmp_path / "model")
    image = ew.load(tmp_path / "model", device="cpu").mechanisms["image"]
    assert (image.flow.network.first_width, image.batch_size) == (88, 512)
    narrow = ew.mechanisms.FlowMatching(width=8)
    narrow.kind = image.kind
    assert narrow.for_device(torch.device("cpu")).settings["width"] == 8
