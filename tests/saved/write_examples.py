"""Write example files of the current format, and their answers. Run once for each new format.

python tests/saved/write_examples.py
"""

import json
import lzma
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from saved_examples import answers, batches, blobs, every_kind, swellings  # noqa: E402
from user_mechanisms import Slope  # noqa: E402

import elsewise as ew  # noqa: E402
from elsewise.io.model_file import FORMAT_VERSION  # noqa: E402


def repeat_weights(module):
    """A short repeating pattern in place of each large matrix, so that the file compresses."""
    for parameter in module.parameters():
        if parameter.ndim > 1 and parameter.numel() > 200:
            pattern = torch.sin(torch.arange(parameter.numel()) % 31 * 2.0)
            parameter.data.copy_(pattern.view(parameter.shape) / parameter[0].numel())


def distilled_model():
    """Every part answers, whatever so short a fit chose."""
    scm = ew.SCM("dose, glow -> image", {"image": ew.mechanisms.FlowMatching(distil=True)})
    mechanism = scm.fit(blobs(), steps=30).mechanisms["image"]
    mechanism.effects.deformation.is_used.fill_(False)
    mechanism.strengths.copy_(torch.tensor([1.5, 0.0]))
    mechanism.is_distilled.fill_(True)
    repeat_weights(mechanism)
    for part in mechanism.effects.shared.parts.values():
        part.uses.copy_(torch.eye(2))
    return scm


def deformed_model():
    with mock.patch("elsewise.mechanisms.image.deformation._are_warped_copies", lambda _: True):
        scm = ew.SCM("dose -> image").fit(swellings(), steps=30)
    scm.mechanisms["image"].strengths.zero_()
    repeat_weights(scm.mechanisms["image"])
    return scm


def latent_images():
    values = blobs().to_frame()
    latent = ew.discover_latent(
        blobs()["image"], intervened=values.notna(), values=values, mixing="neural", time_limit=15
    )
    repeat_weights(torch.nn.ModuleList(latent._latent.encoder.networks))
    repeat_weights(latent.model.mechanisms["image"])
    return latent


def examples():
    data = every_kind()
    arrays = {"coded": ew.mechanisms.ConditionalVAE(2), "coupled": ew.mechanisms.CouplingFlow()}
    graph = "dose -> amount, visits, grade, site, image, vector, coded, coupled; image -> reading"
    scm = ew.SCM(graph, arrays).fit(data, steps=30)
    scm.mechanisms["image"].strengths.fill_(1.5)
    table = data[["dose", "reading"]]
    values = data.to_frame()[["dose", "amount"]]
    latent = ew.discover_latent(
        data["vector"], intervened=values.notna(), values=values, mixing="neural"
    )
    repeat_weights(torch.nn.ModuleList(latent._latent.encoder.networks))
    for module in (*scm.mechanisms.values(), latent.model.mechanisms["x"]):
        repeat_weights(module)
    posterior = ew.discover(table)
    return {
        "scm": scm,
        "posterior": posterior,
        "averaged": posterior.fit(table, graphs=3),
        "latent": latent,
        "ensemble": ew.SCM("dose -> amount, visits, grade, site").fit(data, ensemble=3),
        "users": ew.SCM("dose -> reading", {"reading": Slope(gain=2.0)}).fit(data),
        "confounded": ew.SCM("invited -> dose -> reading; dose <-> reading").fit(batches()),
        "counts": ew.SCM("invited -> genes").fit(batches()),
        "deformed": deformed_model(),
        "distilled": distilled_model(),
        "latent-images": latent_images(),
    }


if __name__ == "__main__":
    folder, expected = Path(__file__).parent / f"format-{FORMAT_VERSION}", {}
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        for name, fitted in examples().items():
            fitted.save(path := Path(scratch) / name)
            (folder / f"{name}.safetensors.xz").write_bytes(lzma.compress(path.read_bytes()))
            expected[name] = answers(name, fitted).round(5).tolist()
    (folder / "answers.json").write_text(json.dumps(expected) + "\n")
