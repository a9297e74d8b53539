"""How the trainer spends a budget, on a clock that only the work moves."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import bars

import elsewise as ew
from elsewise.mechanisms import Rows, Stage
from elsewise.simulate.latent import chain_problem
from elsewise.training import budget as budget_module
from elsewise.training.budget import Budget
from elsewise.training.distributed import Workers
from elsewise.training.trainer import Trainer


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(budget_module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


class Line(torch.nn.Module):
    """A step takes a tenth of a second, and a held-out batch takes `check_seconds`."""

    def __init__(self, clock, check_seconds=lambda now: 0):
        super().__init__()
        self.check_seconds, self.checked_batches = check_seconds, 0
        self.clock, self.level = clock, torch.nn.Parameter(torch.zeros((), dtype=torch.float64))

    def loss(self, rows):
        self.clock.now += 0.1 if self.training else self.check_seconds(self.clock.now)
        self.checked_batches += not self.training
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


@pytest.mark.parametrize(
    "check_seconds",
    [lambda now: 0.5, lambda now: 0.001 if now < 5 else 0.1],
    ids=["always slow", "slow later"],
)
def test_slow_checks_leave_a_stage_its_time_and_are_repeated(check_seconds, clock):
    """All eleven checks of eight batches would take 44 seconds, or 8."""
    line, again = Line(clock, check_seconds), Line(clock)
    record = line.fit([line.stage("only")], Budget.starting_now(30))
    assert record.by_stage["only"] > 0.85 * 300 and line.level > 0
    assert again.fit([again.stage("only")], Budget.starting_now(steps=record)) == record
    assert (again.level, again.checked_batches) == (line.level, line.checked_batches)


def test_quick_checks_are_all_made(clock):
    line = Line(clock, lambda now: 0.001)
    line.fit([line.stage("only")], Budget.starting_now(30))
    assert line.checked_batches == 11 * 8


class Started(Exception):
    pass


def fit_a_model():
    ew.SCM("height -> image").fit(bars(60)[0], time_limit=100)


def find_hidden_variables():
    chain = chain_problem()
    experiments = {"intervened": chain.intervened, "values": chain.values}
    ew.discover_latent(chain.x, **experiments, mixing="neural", time_limit=100)


@pytest.mark.parametrize("fit", [fit_a_model, find_hidden_variables])
def test_a_slow_import_is_not_charged_to_the_first_stage(fit, clock, monkeypatch):
    fabric = Workers().fabric

    def seconds_for_first_stage(import_seconds):
        def imported(workers):
            clock.now = import_seconds
            return fabric

        def run(loop, budget, after_step):
            if loop.stage.heavy:
                raise Started(budget.end - clock.now)

        clock.now = 0
        monkeypatch.setattr(Workers, "fabric", property(imported))
        monkeypatch.setattr("elsewise.training.loop.TrainingLoop.run", run)
        with pytest.raises(Started) as started:
            fit()
        return started.value.args[0]

    assert seconds_for_first_stage(20) == pytest.approx(0.8 * seconds_for_first_stage(0), rel=0.05)
