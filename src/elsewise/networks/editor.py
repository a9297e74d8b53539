"""A network that edits an image from one set of parents to another, in a single pass."""

import torch
from torch import Tensor, nn

from elsewise.networks.conditional import UNet, embedder
from elsewise.networks.landmarks import Landmarks

_MASK_FLOOR = 0.03


class Editor(nn.Module):
    """The edit is scaled by the distance between the parents, so it vanishes as they meet.

    A mask lets it leave pixels almost as they are.
    """

    def __init__(self, shape: tuple[int, ...], features: int) -> None:
        super().__init__()
        self.log_weights = nn.Parameter(torch.zeros(features))
        self.embed = embedder(3 * features)
        self.network = UNet(shape, outputs=3)
        self.before, self.after = (Landmarks(features, self.network) for _ in range(2))

    def start_from(self, network: nn.Module, landmarks: nn.Module) -> None:
        """Take over a generator's layers, all but its head, which stays at zero."""
        body = {key: weight for key, weight in network.state_dict().items() if "head" not in key}
        self.network.load_state_dict(body, strict=False)
        for copy in (self.before, self.after):
            copy.load_state_dict(landmarks.state_dict())

    def forward(self, image: Tensor, old: Tensor, new: Tensor) -> Tensor:
        step = (new - old) * self.log_weights.exp()
        distance = step.norm(dim=1, keepdim=True)
        embedding = self.embed(torch.cat([old, new, 2 * step / (distance + 1e-6)], 1))
        hints = self.after(new, embedding) - self.before(old, embedding)
        offset, gate, mask = self.network(image, embedding, hints).chunk(3, 1)
        # Without its floor the mask can shut everywhere, and never open again.
        edit = (_MASK_FLOOR + 2 * mask.sigmoid()) * (offset + gate * image)
        return image + distance.tanh()[..., None, None] * edit
