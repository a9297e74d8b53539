"""How fast the default image mechanism answers and trains.

python benchmarks/image_speed.py FOLDER MODEL [--released CHECKOUT RELEASED_MODEL] [--width 64]

MODEL is one that morphomnist.py saved. CHECKOUT is a checkout of an earlier commit, and
RELEASED_MODEL one that its own morphomnist.py saved. Each answers in a process of its own.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import elsewise as ew
from common import header, row, timed

GRAPH = "thickness -> intensity; thickness, intensity, digit -> image"


def time_answers(folder, path):
    """Prints images a second, and milliseconds for one. It uses only the released interface."""
    model, cases = ew.load(path), ew.read(folder, split="t10k")

    def seconds(rows):
        return timed(model.counterfactual, rows, {"thickness": lambda value: value + 0.5})[1]

    one = np.median([seconds(cases[case : case + 1]) for case in range(21)])
    print(len(cases) / np.median([seconds(cases) for _ in range(9)]), 1000 * one)


def answering(folder, path, checkout):
    command = [sys.executable, __file__, folder, path, "--answers-only"]
    environment = os.environ | {"PYTHONPATH": str(Path(checkout) / "src")}
    return [float(word) for word in subprocess.check_output(command, env=environment).split()]


def convolution_rate():
    """Operations a second, forwards and backwards, in the precision of training."""
    from elsewise.training.distributed import Workers

    layer = torch.nn.Conv2d(128, 128, 3, padding=1).to(memory_format=torch.channels_last)
    x = torch.randn(64, 128, 28, 28).contiguous(memory_format=torch.channels_last)
    with Workers().fabric.autocast():
        dtype = layer(x).dtype
    x, layer = x.to(dtype).requires_grad_(), layer.to(dtype)
    gradient = torch.randn_like(x)
    seconds = [timed(lambda: layer(x).backward(gradient))[1] for _ in range(12)]
    return 3 * 2 * x.numel() * 128 * 9 / np.median(seconds)


def training_rates(train, width):
    """For each network of a real fit, over whole steps: loading, the optimiser and all."""
    from elsewise.training.loop import TrainingLoop

    take_step, operations, seconds = TrainingLoop._take_step, {}, {}

    def measured_step(loop):
        if loop.step == 0:
            with FlopCounterMode(display=False) as counter:
                result = take_step(loop)
            operations[loop.stage.name] = counter.get_total_flops()
            return result
        result, taken = timed(take_step, loop)
        seconds.setdefault(loop.stage.name, []).append(taken)
        return result

    with mock.patch.object(TrainingLoop, "_take_step", measured_step):
        ew.SCM(GRAPH, {"image": ew.mechanisms.FlowMatching(distil=True, width=width)}).fit(
            train, steps=400
        )
    networks = [name for name in ("predictor", "flow", "editor") if name in seconds]
    return {name: operations[name] / np.median(seconds[name]) for name in networks}


def main(options):
    from elsewise.training.distributed import best_precision

    if options.model:
        header("", "images/s", "one image, ms")
        row("this checkout", *answering(options.folder, options.model, Path(__file__).parents[1]))
    if options.released:
        checkout, model = options.released
        row("released", *answering(options.folder, model, checkout))
    peak = convolution_rate()
    print()
    header(best_precision(), "GFLOP/s", "share")
    row("a large convolution", peak / 1e9, "")
    for name, rate in training_rates(ew.read(options.folder, split="train"), options.width).items():
        row(name, rate / 1e9, f"{rate / peak:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("model", nargs="?")
    parser.add_argument("--released", nargs=2, metavar=("CHECKOUT", "MODEL"))
    parser.add_argument("--width", type=int)
    parser.add_argument("--answers-only", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.answers_only:
        time_answers(arguments.folder, arguments.model)
    else:
        main(arguments)
