"""How fast the default image mechanism answers and trains, beside the reference flow.

python benchmarks/image_speed.py FOLDER MODEL REFERENCE_MODEL

The models are those that morphomnist.py saves for FlowMatching and CouplingFlow.
"""

import sys
import time

import numpy as np
import torch
from common import header, row, timed
from morphomnist import GRAPH
from torch.utils.flop_counter import FlopCounterMode

import elsewise as ew
from elsewise.training.distributed import Workers, best_precision
from elsewise.training.loop import Descent


def answering(model, cases):
    def seconds(rows):
        return timed(model.counterfactual, rows, {"thickness": lambda own: own + 0.5})[1]

    one = np.median([seconds(cases[case : case + 1]) for case in range(21)])
    return len(cases) / np.median([seconds(cases) for _ in range(3)]), 1000 * one


def convolution_rate():
    """Operations a second, forwards and backwards, in the precision of training."""
    layer = torch.nn.Conv2d(128, 128, 3, padding=1).to(memory_format=torch.channels_last)
    x = torch.randn(64, 128, 28, 28).contiguous(memory_format=torch.channels_last)
    with Workers().autocast():
        x, layer = (own.to(layer(x).dtype) for own in (x, layer))
    gradient = torch.randn_like(x.requires_grad_())
    seconds = [timed(lambda: layer(x).backward(gradient))[1] for _ in range(12)]
    return 3 * 2 * x.numel() * 128 * 9 / np.median(seconds)


def training_rates(train):
    """For each stage of a real fit, over whole steps: loading, the optimiser and all."""
    take_step, operations, seconds = Descent._take_step, {}, {}

    def measured_step(descent, spent):
        if descent.step == 0:
            with FlopCounterMode(display=False) as counter:
                result = take_step(descent, spent)
            operations[descent] = counter.get_total_flops()
            return result
        started, result = time.perf_counter(), take_step(descent, spent)
        seconds.setdefault(descent, []).append(time.perf_counter() - started)
        return result

    Descent._take_step = measured_step
    ew.SCM(GRAPH).fit(train, steps=400)
    return [operations[own] / np.median(seconds[own]) for own in seconds if own.stage.heavy]


def main(folder, *paths):
    header("", "images/s", "one image, ms")
    for model in map(ew.load, paths):
        row(
            type(model.mechanisms["image"]).__name__,
            *answering(model, ew.read(folder, split="t10k")),
        )
    peak = convolution_rate()
    print()
    header(best_precision(), "GFLOP/s", "share")
    row("a large convolution", peak / 1e9, "")
    rates = training_rates(ew.read(folder, split="train"))
    for stage, rate in zip(("reader", "flow", "editor"), rates, strict=True):
        row(stage, rate / 1e9, f"{rate / peak:.0%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
