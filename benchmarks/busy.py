"""How much longer a fit takes while another program holds one of its two cores.

python benchmarks/busy.py [--steps 120]

Run it on a quiet Linux machine. Each fit is a process of its own, which imports PyTorch first.
"""

import argparse
import hashlib
import os
import subprocess
import sys
from contextlib import contextmanager

from common import header, row, timed

# Naming OpenMP's default turns off Elsewise's own handling.
SETTINGS = {"Elsewise": {}, "OpenMP's default": {"GOMP_SPINCOUNT": "300000"}}
OVERRIDDEN = ("OMP_NUM_THREADS", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT")


def fit(steps):
    import numpy as np
    import pandas as pd
    import torch

    import elsewise as ew

    assert torch.get_num_threads() == 2, "this needs two cores"
    generator = np.random.default_rng(0)
    radius = generator.uniform(3, 10, 600)
    distance = np.hypot(*np.mgrid[-14:14, -14:14]) + generator.normal(size=(600, 28, 28))
    discs = (255 * np.clip(radius[:, None, None] - distance, 0, 1)).astype(np.uint8)
    data = ew.Dataset(pd.DataFrame({"radius": radius}), arrays={"image": discs})
    model = ew.SCM("radius -> image")
    model.fit(data[:50], steps=1, device="cpu")  # Imports are not part of the figure.
    _, seconds = timed(model.fit, data, steps=steps, device="cpu")
    weights = model.mechanisms["image"].state_dict().values()
    digest = hashlib.sha256(b"".join(weight.numpy().tobytes() for weight in weights))
    print(seconds, digest.hexdigest())


def fit_in_a_process(steps, settings):
    """Its seconds, and a digest of its weights."""
    environment = {name: value for name, value in os.environ.items() if name not in OVERRIDDEN}
    command = [sys.executable, __file__, "--steps", str(steps), "--one-fit"]
    seconds, digest = subprocess.check_output(command, env=environment | settings).split()
    return float(seconds), digest


@contextmanager
def another_program():
    program = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield
    finally:
        program.kill()
        program.wait()


def main(steps):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    header("threads wait by", "alone, s", "beside another program, s", "ratio")
    digests = set()
    for name, settings in SETTINGS.items():
        alone, first_digest = fit_in_a_process(steps, settings)
        with another_program():
            busy, second_digest = fit_in_a_process(steps, settings)
        digests |= {first_digest, second_digest}
        row(name, alone, busy, busy / alone)
    print(f"\nAll four fits gave the same weights: {len(digests) == 1}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--one-fit", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    (fit if options.one_fit else main)(options.steps)
