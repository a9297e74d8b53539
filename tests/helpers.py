"""Small models and data that several test files use."""

import io
from urllib.request import urlopen

import numpy as np
import pandas as pd
from PIL import Image
from scipy import stats

import elsewise as ew
from elsewise.mechanisms import Function


def linear(noise=None, **weights):
    """A written-down mechanism: a weighted sum of parents, plus noise."""
    return Function(
        lambda parents, own: sum(weight * parents[name] for name, weight in weights.items()) + own,
        noise or stats.norm(),
    )


def chain_frame(rows=2000, seed=0):
    """x -> m -> y with unit weights and standard normal noise."""
    return pd.DataFrame(
        np.random.default_rng(seed).normal(size=(rows, 3)).cumsum(1), columns=list("xmy")
    )


def mixed_frame(rows=600, seed=0):
    rng = np.random.default_rng(seed)
    site = rng.choice(["north", "south", "east"], rows)
    age = rng.gamma(20, 2.5, rows)
    treated = (rng.random(rows) < 1 / (1 + np.exp(-(age - 50) / 10))).astype(int)
    score = 0.1 * age + 2 * treated + (site == "north") - 6 + rng.normal(size=rows)
    grades = ["low", "mid", "high"]
    return pd.DataFrame(
        {
            "site": site,
            "age": age,
            "treated": treated,
            "score": score,
            "grade": pd.cut(score + rng.normal(size=rows), [-99, -1, 1, 99], labels=grades),
            "cured": score + rng.logistic(size=rows) > 0,
        },
        index=[f"p{row}" for row in range(rows)],
    )


MIXED_GRAPH = "age -> treated; age, treated, site -> score; score -> grade, cured"


def bar_images(height, brightness, column):
    """8×8 images of a bar, whose column is the part that no variable explains."""
    filled = np.clip(np.asarray(height)[:, None] - np.arange(8), 0, 1)
    across = np.abs(np.arange(8) - np.asarray(column)[:, None] - 0.5) < 1
    return np.rint(
        filled[:, :, None] * across[:, None] * np.asarray(brightness)[:, None, None]
    ).astype(np.uint8)


def bars(rows, seed=0):
    """The data set, and each bar's column."""
    rng = np.random.default_rng(seed)
    height = rng.uniform(2, 7, rows)
    brightness = 100 + 15 * height + rng.uniform(-40, 40, rows)
    column = rng.integers(0, 7, rows)
    frame = pd.DataFrame({"height": height, "brightness": brightness})
    return ew.Dataset(frame, arrays={"image": bar_images(height, brightness, column)}), column


BARS_GRAPH = "height -> brightness; height, brightness -> image"


def png_bytes(pixels):
    Image.fromarray(pixels).save(content := io.BytesIO(), "png")
    return content.getvalue()


def png_pixels(data_url):
    with urlopen(data_url) as content:
        return np.array(Image.open(content))
