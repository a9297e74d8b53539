"""A network that edits an image from one set of parents to another, in a single pass."""

import torch
from torch import Tensor, nn

from elsewise.networks.conditional import NetworkMaker, embedder
from elsewise.networks.grids import per_row

_MASK_FLOOR = 0.03


class Editor(nn.Module):
    """The edit is scaled by the distance between the parents, so it vanishes as they meet.

    A mask lets it leave pixels almost as they are, and a gate passes on the change of the mean.
    """

    def __init__(self, channels: int, features: int, make_network: NetworkMaker) -> None:
        super().__init__()
        self.sizes = [channels, channels, 1, 1]
        self.log_weights = nn.Parameter(torch.zeros(features))
        self.embed = embedder(3 * features)
        self.network = make_network(3 * channels, sum(self.sizes))

    @torch.no_grad()
    def start_from(self, network: nn.Module) -> None:
        """Take over the flow's layers, all but the last. The first ignores its further inputs."""
        weights = self.network.state_dict()
        for key, source in network.state_dict().items():
            if key not in weights:
                continue
            if weights[key].shape == source.shape:
                weights[key].copy_(source)
            elif source.ndim > 1 and len(weights[key]) == len(source):
                weights[key].zero_()[:, : source.shape[1]] = source

    def forward(
        self, image: Tensor, old: Tensor, new: Tensor, means: tuple[Tensor, Tensor]
    ) -> Tensor:
        """`means` are the mean images for the features `old` and `new`."""
        step = (new - old) * self.log_weights.exp()
        distance = step.norm(dim=1, keepdim=True)
        embedding = self.embed(torch.cat([old, new, 2 * step / (distance + 1e-6)], 1))
        change = means[1] - means[0]
        outputs = self.network(torch.cat([image, means[1], change], 1), embedding).float()
        offset, gate, mask, mean_gate = outputs.split(self.sizes, 1)
        edit = per_row(distance.tanh(), image) * torch.addcmul(offset, gate, image)
        # Without its floor the mask can shut everywhere, and never open again.
        return image + (_MASK_FLOOR + 2 * mask.sigmoid()) * torch.addcmul(edit, mean_gate, change)
