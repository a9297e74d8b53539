"""The editor of version 1 of `FlowMatching`."""

import torch
from torch import Tensor, nn

from elsewise.mechanisms.legacy.landmarks import Landmarks
from elsewise.networks.conditional import UNet, embedder

_MASK_FLOOR = 0.03


class Editor(nn.Module):
    """The edit is scaled by the distance between the parents, so it vanishes as they meet.

    A mask lets it leave pixels almost as they are.
    """

    def __init__(self, shape: tuple[int, ...], features: int) -> None:
        super().__init__()
        self.log_weights = nn.Parameter(torch.zeros(features))
        self.embed = embedder(3 * features)
        self.network = UNet(shape[1:], shape[0], 3 * shape[0])
        self.before, self.after = (Landmarks(features, self.network) for _ in range(2))

    def forward(self, image: Tensor, old: Tensor, new: Tensor) -> Tensor:
        step = (new - old) * self.log_weights.exp()
        distance = step.norm(dim=1, keepdim=True)
        embedding = self.embed(torch.cat([old, new, 2 * step / (distance + 1e-6)], 1))
        hints = self.after(new, embedding) - self.before(old, embedding)
        offset, gate, mask = self.network(image, embedding, hints).chunk(3, 1)
        # Without its floor the mask can shut everywhere, and never open again.
        edit = (_MASK_FLOOR + 2 * mask.sigmoid()) * (offset + gate * image)
        return image + distance.tanh()[..., None, None] * edit
