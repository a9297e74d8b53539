"""How the trainer spends a budget, on a clock that only the work moves."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from elsewise.mechanisms import Rows, Stage
from elsewise.training import budget as budget_module
from elsewise.training.budget import Budget
from elsewise.training.trainer import Trainer


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(budget_module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


class Line(torch.nn.Module):
    """A step takes a tenth of a second."""

    def __init__(self, clock):
        super().__init__()
        self.clock, self.level = clock, torch.nn.Parameter(torch.zeros((), dtype=torch.float64))

    def loss(self, rows):
        self.clock.now += 0.1 * self.training
        return (rows.value - self.level) ** 2

    def stage(self, name, **options):
        return replace(Stage(self.loss, self, 10**4, 8, 1e-3, heavy=True, name=name), **options)

    def fit(self, stages, budget):
        column = np.linspace(5, 6, 128)
        rows = Rows(column, {}, np.arange(128), generator=torch.Generator().manual_seed(0))
        Trainer().run(self, "line", stages, rows[::2], rows[1::2], budget)
        return budget.record


def test_a_stage_that_is_not_wanted_leaves_its_time_to_later_ones(clock):
    line = Line(clock)
    stages = [
        line.stage("first", only_if=lambda: line.level == 0),
        line.stage("second", only_if=lambda: line.level == 0),
        line.stage("third"),
    ]
    steps = line.fit(stages, Budget.starting_now(36)).by_stage
    assert list(steps) == ["first", "third"]
    assert steps["third"] > 2 * steps["first"]
