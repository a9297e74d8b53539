"""A user's mechanism as the manual teaches it."""

import time

import torch

from elsewise.mechanisms import Mechanism, Stage


class Slope(Mechanism):
    """value = gain·slope·(the sum of the parents) + noise."""

    kinds = ("real",)

    def __init__(self, gain=1.0):
        super().__init__(gain=gain)

    def build(self, name, kind, parents):
        super().build(name, kind, parents)
        self.register_buffer("slope", torch.zeros((), dtype=torch.float64))

    def start(self, train, held_out, budget):
        assert budget.end > time.monotonic()
        rows = train + held_out
        x = self.settings["gain"] * sum(rows.parents.values())
        self.slope = x @ rows.value / (x @ x)

    def generate(self, noise, parents):
        return self.settings["gain"] * self.slope * sum(parents.values()) + noise

    def abduct(self, value, parents):
        return value - self.generate(0.0, parents)

    def log_prob(self, value, parents):
        return self.noise_log_prob(self.abduct(value, parents))


class TrainedSlope(Slope):
    """It uses every optional member: stages, noise of its own, and a shortcut for edits."""

    can_edit_directly = True

    def build(self, name, kind, parents):
        Mechanism.build(self, name, kind, parents)
        self.slope = torch.nn.Parameter(torch.randn((), dtype=torch.float64))
        self.calls = []

    def start(self, train, held_out, budget):
        self.calls.append("start")

    def stages(self, rows):
        def prepare(train, held_out, steps, budget, autocast):
            assert budget.end > time.monotonic()
            with autocast():
                self.calls.append("prepare")
            return train, held_out

        def conclude(held_out, budget):
            self.calls.append("conclude")

        return [
            Stage(self.loss, self, 300, 64, 0.1, heavy=True, prepare=prepare, conclude=conclude)
        ]

    def finish(self, train, held_out, budget):
        self.calls.append("finish")

    def sample_noise(self, count):
        return torch.distributions.Laplace(0.0, 1.0).sample((count,)).double()

    def noise_log_prob(self, noise):
        return torch.distributions.Laplace(0.0, 1.0).log_prob(noise)

    def quantile(self, normal, parents):
        return self.generate(self.sample_noise(len(normal)), parents)

    def edit_directly(self, value, parents, new_parents):
        self.calls.append("edit")
        return self.generate(self.abduct(value, parents), new_parents)
