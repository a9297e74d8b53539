"""The command line, with a checkpoint at every step. It can signal itself in mid-training."""

import hashlib
import itertools
import os
import signal

from elsewise import cli
from elsewise.scm import scm
from elsewise.training import checkpoint, loop

checkpoint.SECONDS_BETWEEN_WRITES = 0
take_step, fit, steps = loop.TrainingLoop._take_step, scm.SCM.fit, itertools.count(1)


def counted_step(self):
    if self.stage.heavy and next(steps) == int(os.environ.get("STOP_AT", 0)):
        os.kill(os.getpid(), signal.Signals[os.environ["SIGNAL"]])
    return take_step(self)


def reported_fit(self, *arguments, **options):
    fit(self, *arguments, **options)
    weights = [weight for each in self.mechanisms.values() for weight in each.state_dict().values()]
    digest = hashlib.sha256(b"".join(weight.contiguous().numpy().tobytes() for weight in weights))
    os.write(1, f"steps {next(steps) - 1} weights {digest.hexdigest()}\n".encode())
    return self


signal.signal(signal.SIGINT, signal.default_int_handler)
loop.TrainingLoop._take_step, scm.SCM.fit = counted_step, reported_fit
cli.main()
