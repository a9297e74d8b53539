"""Audits, harmonisation and augmentation, on one tissue field as five slide scanners saw it.

python benchmarks/scanners.py audit|tiles|augmentation five.npz [--model FILE] [--picture FILE.png]

The file has `image`, of shape (5, 224, 224, 3), and `scanner`. Models see 2,000 unpaired patches
from row 64 down, and the rows above are for scoring. An existing --model is opened, or else saved.
"""

import argparse
import itertools
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import ndimage, special
from torch import nn

import elsewise as ew
from common import header, peak_gigabytes, row
from elsewise.display.images import draw_images

SIDE, TOP = 32, 64


def places(rng, count, is_training):
    rows = rng.integers(*((TOP, 225 - SIDE) if is_training else (0, TOP + 1 - SIDE)), count)
    return np.stack([rows, rng.integers(0, 225 - SIDE, count)], 1)


def patches(fields, names, scanners, corners, **columns):
    scanners = np.broadcast_to(scanners, len(corners))
    cut = [
        fields[one, y : y + SIDE, x : x + SIDE]
        for one, (y, x) in zip(scanners, corners, strict=True)
    ]
    frame = pd.DataFrame({"scanner": names[scanners], **columns})
    return ew.Dataset(frame, arrays={"image": np.stack(cut)})


def scanner_model(fields, names, options):
    if options.model and options.model.exists():
        return ew.load(options.model)
    rng = np.random.default_rng(0)
    train = patches(fields, names, rng.integers(5, size=2000), places(rng, 2000, True))
    model = ew.SCM("scanner -> image").fit(train, steps=options.steps)
    if options.model:
        model.save(options.model)
    return model


def detectors():
    def grey(images):
        return images.mean(3)

    def nuclei(images):
        smooth = ndimage.gaussian_filter(grey(images), (0, 1, 1))
        middle, spread = smooth.mean((1, 2), keepdims=True), smooth.std((1, 2), keepdims=True)
        return (smooth < middle - spread).mean((1, 2))

    torch.manual_seed(0)
    return {
        "share of dark pixels": lambda images: (grey(images) < 180).mean((1, 2)),
        "share of dark pixels, after normalising": nuclei,
        "red less blue": lambda images: (1.0 * images[..., 0] - images[..., 2]).mean((1, 2)),
        "edge strength": lambda images: abs(np.diff(grey(images), axis=2)).mean((1, 2)),
        "contrast, as a probability": lambda images: special.expit(
            grey(images).std((1, 2)) / 5 - 6
        ),
        "an untrained network": network(1),
    }


def network(outputs):
    layers = [nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, outputs))


def outputs_of(classifier, data):
    if not isinstance(classifier, nn.Module):
        return classifier(data["image"])
    (batch,) = torch.utils.data.DataLoader(data.to_torch(), batch_size=len(data))
    return classifier(batch["image"]).detach().numpy().squeeze()


def audit(fields, names, options):
    model, corners = (
        scanner_model(fields, names, options),
        places(np.random.default_rng(1), 75, False),
    )
    cases = [patches(fields, names, scanner, corners) for scanner in range(5)]
    header(
        "detector",
        "truth held",
        "by the cases' interval alone",
        "mean size of the truth",
        "mean error",
        "mean half-width",
        "clear of zero",
    )
    for name, detector in detectors().items():
        scores, found = [outputs_of(detector, one) for one in cases], []
        for old, new in itertools.permutations(range(5), 2):
            answer = ew.audit(model, cases[old], detector, {"scanner": names[new]})
            narrow = 1.67 * (answer.cases["after"] - answer.cases["before"]).sem()
            found.append([*answer.table.iloc[0, :3], narrow, (scores[new] - scores[old]).mean()])
        estimate, low, high, narrow, truth = np.transpose(found)
        error, is_clear = abs(estimate - truth), (low > 0) | (high < 0)
        shares = ((low <= truth) & (truth <= high)).mean(), (error <= narrow).mean()
        sizes = abs(truth).mean(), error.mean(), (high - low).mean() / 2
        row(
            name,
            *(f"{share:.0%}" for share in shares),
            *map(float, sizes),
            f"{is_clear.mean():.0%}",
        )


def tiles(fields, names, options):
    model, found = scanner_model(fields, names, options), []

    def harmonised(field, old, new):
        data = ew.Dataset(pd.DataFrame({"scanner": [names[old]]}), arrays={"image": field[None]})
        return model.counterfactual(data, {"scanner": names[new]}, tile=True)["image"][0]

    for old, new in itertools.permutations(range(5), 2):
        seen, truth = fields[old, :TOP], 1.0 * fields[new, :TOP]
        first, second = fields[[old, new], TOP:].reshape(2, -1, 3)
        matched = (seen - first.mean(0)) * second.std(0) / first.std(0) + second.mean(0)
        corners = list(itertools.product(range(0, TOP, SIDE), range(0, 224, SIDE)))
        cut = model.counterfactual(patches(fields, names, old, corners), {"scanner": names[new]})
        joined = np.vstack([np.hstack(line) for line in np.split(cut["image"], TOP // SIDE)])
        answers = seen, matched.clip(0, 255), joined, harmonised(seen, old, new)
        found.append([(abs(one - truth).mean(), seam_ratio(1.0 * one - seen)) for one in answers])
    header("", "error in grey levels", "steps of the change at tile edges, over elsewhere")
    methods = (
        "unchanged",
        "each channel's mean and spread matched",
        "patches side by side",
        "tile=True",
    )
    for method, figures in zip(methods, np.mean(found, 0), strict=True):
        row(method, *map(float, figures))
    if options.picture:
        rows = {"observed": fields[0], "tile=True": harmonised(fields[0], 0, 3), "truth": fields[3]}
        rows["change"] = 1.0 * rows["tile=True"] - fields[0]
        figure = draw_images([(name, one[None]) for name, one in rows.items()], differences=[3])
        figure.savefig(options.picture, dpi=330)
    large = np.pad(fields[0], [(0, options.side - 224)] * 2 + [(0, 0)], "symmetric")
    peak, started = peak_gigabytes(), time.process_time()
    harmonised(large, 0, 3)
    seconds = time.process_time() - started
    print(f"\n{options.side} px: {seconds:.0f} CPU s, peak {peak:.2f} to {peak_gigabytes():.2f} GB")


def seam_ratio(change):
    steps = abs(np.diff(change, axis=1)).mean((0, 2))
    return steps[SIDE - 1 :: SIDE].mean() / (steps.mean() or np.nan)


def augmentation(fields, names, options):
    """Dense tissue is nearly always on one scanner, and loose tissue on another."""
    rng, density = np.random.default_rng(0), -ndimage.uniform_filter(fields.mean((0, 3)), SIDE)

    def is_dense(corners):
        return density[tuple((corners + SIDE // 2).T)] > np.median(density)

    def sample(count, agreement, is_training):
        corners = places(rng, count, is_training)
        scanners = np.where(is_dense(corners) == (rng.random(count) < agreement), 0, 3)
        return patches(fields, names, scanners, corners, dense=is_dense(corners))

    train, test = sample(2000, 0.99, True), sample(600, 0.5, False)
    if options.model and options.model.exists():
        model = ew.load(options.model)
    else:
        model = ew.SCM("dense -> scanner; dense, scanner -> image").fit(train, steps=options.steps)
        if options.model:
            model.save(options.model)
    first, second = names[[0, 3]]
    other = {"scanner": lambda scanner: np.where(scanner == first, second, first)}
    counts = train.to_frame().groupby(["dense", "scanner"])["dense"].transform("size")
    edited = model.counterfactual(train, other)
    linear = ew.SCM(model.graph, {"image": ew.mechanisms.LinearGaussian()}).fit(train)
    methods = {
        "as observed": (train, None),
        "reweighted": (train, 1 / counts.to_numpy()),
        "with counterfactuals": (ew.concat([train, edited]), None),
        "with those, and edited back": (
            ew.concat([train, edited, model.counterfactual(edited, other)]),
            None,
        ),
        "with counterfactuals by LinearGaussian": (
            ew.concat([train, linear.counterfactual(train, other)]),
            None,
        ),
        "rows with no shortcut": (sample(2000, 0.5, True), None),
    }
    cells = test.to_frame()
    header(
        "training", "accuracy", "in the worst group", "audited effect of the scanner", "true effect"
    )
    corners = places(rng, 100, False)
    pair = [patches(fields, names, one, corners, dense=is_dense(corners)) for one in (0, 3)]
    for name, (data, weights) in methods.items():
        found = []
        for seed in range(3):
            classifier = trained(data, weights, seed)
            is_right = (outputs_of(classifier, test) > 0.5) == test["dense"]
            worst = cells.assign(right=is_right).groupby(["dense", "scanner"])["right"].mean().min()
            found.append([is_right.mean(), worst])
        effect = ew.audit(model, pair[0], classifier, {"scanner": second}).table.iloc[0]
        truth = np.diff([outputs_of(classifier, one).mean() for one in pair])[0]
        shown = "{estimate:.2f} [{low:.2f}, {high:.2f}]".format(**effect)
        row(name, *(f"{one:.0%}" for one in np.mean(found, 0)), shown, f"{truth:.2f}")


def trained(data, weights, seed, steps=400):
    torch.manual_seed(seed)
    (rows,) = torch.utils.data.DataLoader(data.to_torch(), batch_size=len(data))
    chances = torch.ones(len(data)) if weights is None else torch.tensor(weights)
    classifier = nn.Sequential(nn.BatchNorm2d(3), network(1))
    optimiser = torch.optim.Adam(classifier.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for batch in chances.multinomial(64 * steps, replacement=True).view(steps, -1):
        logits = classifier(rows["image"][batch])[:, 0]
        optimiser.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(
            logits, rows["dense"][batch].float()
        ).backward()
        optimiser.step()
        schedule.step()
    return nn.Sequential(classifier, nn.Sigmoid()).eval()


def main():
    jobs = {job.__name__: job for job in (audit, tiles, augmentation)}
    parser = argparse.ArgumentParser()
    parser.add_argument("job", choices=jobs)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--side", type=int, default=4096, help="of the large field")
    parser.add_argument("--model", type=Path)
    parser.add_argument("--picture", type=Path)
    options = parser.parse_args()
    with np.load(options.data) as file:
        jobs[options.job](file["image"], file["scanner"], options)


if __name__ == "__main__":
    main()
