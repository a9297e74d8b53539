"""Versions 1 and 2 of `ConditionalVAE`."""

import math
from collections.abc import Mapping

import torch
from torch import Generator, Tensor

from elsewise.data.kinds import Kind
from elsewise.data.rows import Parents
from elsewise.mechanisms.image import autoencoder as current
from elsewise.mechanisms.image.base import normal_like
from elsewise.mechanisms.legacy.base import EarlierArrayMechanism, FirstArrayMechanism
from elsewise.mechanisms.legacy.effects import MeanAndGain
from elsewise.mechanisms.registry import register
from elsewise.networks.conditional import embedder, network_maker
from elsewise.networks.encoders import ArrayEncoder, perceptron
from elsewise.stats.transforms import normal_log_density

_DECODER_SPREAD = 0.5


@register("ConditionalVAE", version=2)
class SecondVAE(EarlierArrayMechanism, current.ConditionalVAE):
    successor = current.ConditionalVAE

    def build(self, name: str, kind: Kind, parents: Mapping[str, Kind]) -> None:
        super().build(name, kind, parents)
        if kind.spatial_axes:
            self.effects = MeanAndGain(self.scaling, self.features, may_deform=False)


# Summaries and messages name a mechanism by its class.
SecondVAE.__name__ = "ConditionalVAE"


@register("ConditionalVAE", version=1)
class ConditionalVAE(FirstArrayMechanism):
    successor = current.ConditionalVAE
    density_caveat = "a lower bound (the ELBO), estimated from one draw"

    def __init__(self, latent_size: int = 32) -> None:
        super().__init__(latent_size=latent_size)

    def build(self, name: str, kind: Kind, parents: Mapping[str, Kind]) -> None:
        super().build(name, kind, parents)
        self.code_size, self.residual_size = self.settings["latent_size"], self.size
        self.summarise = ArrayEncoder(kind, 128)
        self.posterior = perceptron(128 + self.features.size, 128, 2 * self.code_size)
        self.embed = embedder(self.code_size + self.features.size)
        self.decoder = network_maker(self.shape)(0, self.shape[0])

    def _posterior(self, standard: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        summary = self.summarise(self.standardise.scaling.users_layout(standard))
        mean, log_spread = self.posterior(torch.cat([summary, features], 1)).float().chunk(2, 1)
        return mean, log_spread.clamp(-8, 2)

    def _mean(self, code: Tensor, features: Tensor) -> Tensor:
        return self.decoder(None, self.embed(torch.cat([code, features], 1)))

    def _encode(self, value: Tensor, parents: Parents) -> Tensor:
        standard, features = self.standard(value, parents), self.features(parents, len(value))
        code, _ = self._posterior(standard, features)
        return torch.cat([code, (standard - self._mean(code, features)).flatten(1)], 1)

    def _decode(self, noise: Tensor, parents: Parents) -> Tensor:
        code, residual = noise.split([self.code_size, self.residual_size], 1)
        mean = self._mean(code, self.features(parents, len(noise)))
        return self._restored(mean + residual.reshape(mean.shape), parents)

    def _log_density(
        self, value: Tensor, parents: Parents, generator: Generator | None = None
    ) -> Tensor:
        standard, features = self.standard(value, parents), self.features(parents, len(value))
        mean, log_spread = self._posterior(standard, features)
        code = mean + log_spread.exp() * normal_like(mean, generator)
        misfit = (standard - self._mean(code, features)) / _DECODER_SPREAD
        fit = (normal_log_density(misfit) - math.log(_DECODER_SPREAD)).flatten(1).sum(1)
        divergence = ((mean**2 + (2 * log_spread).exp() - 1) / 2 - log_spread).sum(1)
        return (
            fit
            - divergence
            + self.standardise.log_determinant(self.features.plain(parents, len(value)))
        )
