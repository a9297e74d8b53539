"""A network that edits an image from one set of parents to another, in a single pass."""

import torch
from torch import Tensor, nn

from elsewise.mechanisms.networks.conditional import UNet, embedder
from elsewise.mechanisms.networks.encoders import zeroed


class Editor(nn.Module):
    """The edit is scaled by the distance between the parents, so it vanishes as they meet."""

    def __init__(self, shape: tuple[int, ...], features: int) -> None:
        super().__init__()
        self.log_weights = nn.Parameter(torch.zeros(features))
        self.embed = embedder(3 * features)
        self.network = UNet(shape, outputs=2)

    def start_from(self, trained: nn.Module) -> None:
        self.network.load_state_dict(trained.state_dict())
        zeroed(self.network.head)

    def forward(self, image: Tensor, old: Tensor, new: Tensor) -> Tensor:
        step = (new - old) * self.log_weights.exp()
        distance = step.norm(dim=1, keepdim=True)
        embedding = self.embed(torch.cat([old, new, 2 * step / (distance + 1e-6)], 1))
        offset, gate = self.network(image, embedding).chunk(2, 1)
        return image + distance.tanh()[..., None, None] * (offset + gate * image)
