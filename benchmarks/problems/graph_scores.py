"""Scores of discovered graphs. Matrices are [cause, effect]."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats


def expected_shd(probabilities: ArrayLike, truth: ArrayLike) -> float:
    """The mean structural Hamming distance, in which a reversed edge counts twice."""
    return float(np.abs(np.asarray(probabilities, float) - (np.asarray(truth) != 0)).sum())


def shd(graph: ArrayLike, truth: ArrayLike) -> float:
    """The structural Hamming distance, in which a reversed edge counts once.

    An undirected edge is given as a half each way. If it is true, it counts a half.
    """
    stated, edges = np.asarray(graph, float), np.asarray(truth) != 0
    extra = np.triu(stated + stated.T)[~(edges | edges.T)]
    return float((1 - stated[edges]).sum() + extra.sum())


def auroc(probabilities: ArrayLike, truth: ArrayLike, *, skeleton: bool = False) -> float:
    scores, edges = np.asarray(probabilities, float), np.asarray(truth) != 0
    pairs = ~np.eye(len(edges), dtype=bool)
    if skeleton:
        scores, edges, pairs = scores + scores.T, edges | edges.T, np.triu(pairs)
    present, absent = scores[pairs & edges], scores[pairs & ~edges]
    if not (present.size and absent.size):
        return np.nan
    return float(stats.mannwhitneyu(present, absent).statistic / present.size / absent.size)


def calibration_gaps(probabilities: ArrayLike, outcomes: ArrayLike, bins: int = 10) -> np.ndarray:
    """In each bin of probability, the events expected less those seen. Problems' gaps add up."""
    stated = np.ravel(probabilities)
    places = np.minimum(stated * bins, bins - 1).astype(int)
    return np.bincount(places, stated - np.ravel(outcomes), bins)


def calibration_error(probabilities: ArrayLike, outcomes: ArrayLike, bins: int = 10) -> float:
    """The expected gap between stated probability and observed frequency."""
    gaps = calibration_gaps(probabilities, outcomes, bins)
    return float(np.abs(gaps).sum() / np.size(probabilities))


def weight_mse(weights: np.ndarray, truth: np.ndarray) -> float:
    """For each pair of variables, averaged over any leading axis of draws."""
    return float(
        np.mean(((weights - truth) ** 2).sum((-2, -1))) / (len(truth) * (len(truth) - 1) / 2)
    )


def linear_covariance(weights: np.ndarray, scales: np.ndarray) -> np.ndarray:
    root = scales[..., None] * np.linalg.inv(np.eye(weights.shape[-1]) - weights)
    return root.swapaxes(-1, -2) @ root


def gaussian_kl(first: np.ndarray, second: np.ndarray) -> float:
    """KL(first ‖ second) for centred Gaussians, averaged over any leading axis of `second`."""
    ratio = np.linalg.solve(second, np.broadcast_to(first, second.shape))
    return float(
        np.mean(np.trace(ratio, axis1=-2, axis2=-1) - len(first) - np.linalg.slogdet(ratio)[1]) / 2
    )


def mcc(recovered: ArrayLike, truth: ArrayLike) -> float:
    """The mean absolute correlation of each column with its namesake; no matching flatters it."""
    pairs = zip(np.asarray(recovered).T, np.asarray(truth).T, strict=True)
    return float(np.mean([abs(np.corrcoef(first, second)[0, 1]) for first, second in pairs]))


def sure_edges(probabilities: np.ndarray, truth: np.ndarray, links: np.ndarray) -> dict[str, int]:
    """Counts of the edges above 0.95, and of the `links` that are sure in either direction."""
    is_sure, links = probabilities > 0.95, np.triu(links | links.T)
    return {
        "sure": is_sure.sum(),
        "sure and true": (is_sure & truth).sum(),
        "links": links.sum(),
        "sure links": (probabilities + probabilities.T > 0.95)[links].sum(),
    }


def sure_figures(scores: pd.DataFrame) -> dict[str, float]:
    """Pools the counts of `sure_edges` over problems."""
    total = scores[["sure", "sure and true", "links", "sure links"]].sum()
    return {
        "sure edges": total["sure"],
        "of them true": total["sure and true"] / total["sure"] if total["sure"] else np.nan,
        "true links sure": total["sure links"] / total["links"] if total["links"] else np.nan,
    }
