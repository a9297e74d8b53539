from types import SimpleNamespace

import numpy as np
import pytest

from elsewise.data.kinds import Vector
from elsewise.latent.encoder import Encoder
from elsewise.latent.projection import Projection, calibrated


def test_a_networks_noise_is_no_more_than_the_error_that_labels_show():
    rng = np.random.default_rng(0)
    labels = rng.normal(size=(5000, 2))
    y = labels + rng.normal(size=labels.shape) * [0.1, 0.5]
    encoder, guessed = Encoder(Vector(shape=(2,)), np.eye(2), np.zeros(2)), np.diag([0.6, 0.1])
    projection = Projection(encoder, y, guessed, 1e-9, replicas=np.stack([y, y]))
    found = calibrated(projection, SimpleNamespace(labels=labels, has_labels=[True, True]), y)
    assert found.noise.diagonal() == pytest.approx([0.01, 0.1], rel=0.1)
    assert found.label_errors == pytest.approx({0: 0, 1: 0.15}, abs=0.02)
