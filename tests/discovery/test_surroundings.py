"""Discovery works whatever the state of the process and of the install."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import chain_frame

import elsewise as ew
from elsewise.baselines import nets
from elsewise.simulate.latent import chain_problem

PROGRAM = """
import numpy as np
import elsewise.discovery.observed
from elsewise.discovery.compiling import compiled
from elsewise.discovery.samplers import search
parents = compiled(search.listed_parents.py_func)(np.array([False, True]))
print(search.__file__, parents[0])
"""


def test_an_install_with_nowhere_to_cache(tmp_path):
    """Permissions do not bind root, so a file stands where each cache folder would go."""
    package = tmp_path / "elsewise"
    shutil.copytree(Path(ew.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    for source in package.rglob("__init__.py"):
        (source.parent / "__pycache__").touch()
    home = tmp_path / "home"
    home.touch()
    environment = os.environ | {
        "PYTHONPATH": str(tmp_path),
        "HOME": str(home),
        "XDG_CACHE_HOME": str(home),
        "NUMBA_CACHE_DIR": "",
    }
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True)
    assert output == f"{package / 'discovery/samplers/search.py'} 1\n"


@contextmanager
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def bcd_nets():
    return ew.discover(chain_frame(100), method="bcd-nets").edges()


def decoder_bcd():
    chain = chain_problem()
    covariance = pd.DataFrame(np.eye(3), chain.scm.names, chain.scm.names)
    method = ew.DecoderBCD(covariance=covariance, steps=5)
    found = ew.discover_latent(
        chain.x, intervened=chain.intervened, values=chain.values, method=method
    )
    return found.edges()


@pytest.mark.parametrize("baseline", [bcd_nets, decoder_bcd])
def test_the_baselines_neither_heed_nor_change_pytorchs_state(baseline, monkeypatch):
    monkeypatch.setattr(nets, "_MIN_STEPS", 5)
    monkeypatch.setattr(nets, "_STEPS_A_VARIABLE", 1)
    state = torch.get_rng_state()
    expected = baseline()
    assert torch.equal(torch.get_rng_state(), state)
    for surroundings in (torch.no_grad, torch.inference_mode, float64_by_default):
        with surroundings():
            pd.testing.assert_frame_equal(baseline(), expected, check_exact=True)
