"""An independent judge of edited faces: logistic regressions on DINOv2's features."""

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression


class FaceJudge:
    def __init__(self, frame, images, is_held_out):
        from transformers import AutoModel

        self.network = AutoModel.from_pretrained("facebook/dinov2-small").eval()
        self.frame, self.is_held_out, self.real = frame, is_held_out, self.features(images)

    @torch.no_grad()
    def features(self, images):
        grey = torch.tensor(images[:, None] / 255).float()
        grey = torch.nn.functional.interpolate(grey, (126, 126), mode="bilinear")
        mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        tokens = [
            self.network(part).last_hidden_state[:, 0]
            for part in ((grey - mean) / spread).split(32)
        ]
        return torch.nn.functional.normalize(torch.cat(tokens)).numpy()

    def scores(self, images, name, wanted, cases, truths):
        """The shares judged to show `wanted` and the same person, and the distance to the truth."""
        features, others = self.features(images), self.is_held_out.copy()
        others[cases] = False

        def judged(column, rows):
            reader = LogisticRegression(C=100, max_iter=1000)
            return reader.fit(self.real[rows], self.frame[column][rows]).predict(features)

        return (
            f"{np.mean(judged(name, ~self.is_held_out) == wanted):.0%}",
            f"{np.mean(judged('subject', others) == self.frame['subject'][cases]):.0%}",
            float(1 - (features * self.real[truths]).sum(1).mean()),
        )
