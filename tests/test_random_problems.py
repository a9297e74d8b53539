"""The generators' truths against independent answers, and Elsewise on a quick slice of them."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import random_problems
from problems.families import FAMILIES, discovery, effects, hidden_causes, images, latent
from problems.forms import NOISES
from problems.interval_scores import regression
from problems.routes import route

pytestmark = pytest.mark.filterwarnings("ignore::elsewise.ElsewiseWarning", "ignore:Mean of empty")
PLAIN = ["clean", "linear", "normal noise"]


def slopes(y, *columns):
    return np.linalg.lstsq(np.column_stack([*columns, np.ones(len(y))]), y, rcond=None)[0][:-1]


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_every_trait_comes_on_request_with_all_that_it_needs(family):
    menu = family.MENU
    assert len(set(menu.names)) == len(menu.names)
    for seed, name in enumerate(menu.names):
        traits = menu.draw(seed, [name])
        assert name in traits and traits == menu.draw(seed, [name])
        assert all(len(traits & set(aspect)) == 1 for aspect in menu.aspects)
        assert all(traits >= set(menu.needs.get(trait, ())) for trait in traits)


def test_clean_keeps_out_other_troubles_and_a_contradiction_is_refused():
    troubles = set().union(*discovery.MENU.troubles)
    for seed in range(30):
        assert discovery.MENU.draw(seed, ["clean", "feedback"]) & troubles == {"feedback"}
    with pytest.raises(ValueError, match="No problem has all of"):
        discovery.MENU.draw(0, ["feedback", "curved"])


@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_a_noise_is_standardised(noise):
    values = noise(stats.norm.ppf((np.arange(200_000) + 0.5) / 200_000))
    assert (values.mean(), values.std()) == pytest.approx((0, 1), abs=0.01)


@pytest.mark.parametrize(
    "outcome", ["real outcome", "yes-or-no outcome", "positive outcome", "count outcome"]
)
def test_the_true_effect_is_the_difference_in_a_large_trial(outcome):
    wanted = ["clean", "trial", "huge table", "two arms", "few covariates", "mediator", "odd units"]
    problem = effects.draw(len(outcome), [*wanted, outcome])
    difference, error = regression(problem.frame[["t", "y"]], "y", "t")
    assert abs(difference - problem.effect) < 3.5 * error < 0.2 * problem.effect
    assert problem.own_effects.mean() == pytest.approx(problem.effect, rel=0.03)


def test_true_conditional_effects_are_those_of_a_line_for_each_arm():
    wanted = [*PLAIN, "huge table", "confounded", "two arms", "real outcome", "varying effect"]
    problem = effects.draw(0, [*wanted, "few covariates", "no levels", "plain units"])
    arms = []
    for _, arm in problem.frame.assign(one=1).groupby("t"):
        weights = np.linalg.lstsq(arm[[*problem.cases, "one"]].astype(float), arm["y"], None)[0]
        arms.append(problem.cases.assign(one=1).to_numpy(float) @ weights)
    np.testing.assert_allclose(arms[1] - arms[0], problem.conditional_effects, atol=0.1)
    assert problem.conditional_effects.std() > 0.4
    assert regression(problem.frame[["t", "y"]], "y", "t")[0] > problem.effect + 0.2


@pytest.mark.parametrize("trouble", ["dropout", "missing confounder", "sampling weights"])
def test_a_trouble_misleads_least_squares_and_its_remedy_does_not(trouble):
    wanted = [*PLAIN, "huge table", "trial", "two arms", "real outcome", "few covariates"]
    problem = effects.draw(0, [*wanted, trouble, "varying effect", "no levels", "plain units"])
    estimate, error = regression(problem.frame[["x0", "t", "y"]], "y", "t")
    rows = problem.complete.assign(weight=problem.complete.get("weight", 1))
    control, treated = (np.average(arm["y"], weights=arm["weight"]) for _, arm in rows.groupby("t"))
    assert abs(treated - control - problem.effect) < 4 * error
    assert abs(estimate - problem.effect) > 8 * error


@pytest.mark.parametrize(
    ("edges", "expected"),
    [
        ("ty xt xy", "adjustment"),
        ("ty Ut Uy", "not identified"),
        ("zt ty Ut Uy", "instrument"),
        ("zt ty zy Ut Uy", "not identified"),
        ("tm my Ut Uy", "front door"),
        ("tm my Ut Um", "not identified"),
        ("tm my ty Um Uy", "adjustment"),
        ("wz zt ty Uw Ut Vw Vy", "longer formula"),  # Pearl's napkin.
    ],
)
def test_the_routes_of_textbook_graphs(edges, expected):
    graph = nx.DiGraph([tuple(edge) for edge in edges.split()])
    assert route(graph, {node for node in graph if node.islower()}, "t", "y") == expected


@pytest.mark.parametrize("way", hidden_causes.ROUTES)
def test_a_confounded_effect_is_the_slope_once_the_hidden_causes_are_seen(way):
    wanted = [*PLAIN, "huge table", "dose", "real outcome", "continuous", "odd units"]
    problem = hidden_causes.draw(0, [*wanted, way])
    t, y = problem.treatment, problem.outcome
    graph = nx.DiGraph([own.split(" -> ") for own in problem.graph.split("; ") if " -> " in own])
    frame = problem.frame[[*graph.predecessors(t), t, y]].join(pd.DataFrame(problem.hidden))
    estimate, error = np.multiply(regression(frame, y, t), np.subtract(*problem.arms))
    assert abs(estimate - problem.effect) < 3.5 * error < 0.03 * frame[y].std()


@pytest.mark.parametrize("trouble", ["clean", "series", "hidden confounder"])
def test_the_true_graph_leaves_independent_residuals_but_for_hidden_causes(trouble):
    wanted = [*PLAIN, trouble, "huge table", "usual variables", "continuous", "observations"]
    problem = discovery.draw(0, [*wanted, "time order"])
    values = problem.values.to_numpy()
    both, residuals = np.c_[values[1:], values[:-1]], []
    for node, is_parent in enumerate(np.r_[problem.edges, problem.lagged].T):
        weights = slopes(both[:, node], both[:, is_parent])
        residuals.append(both[:, node] - both[:, is_parent] @ weights)
        assert trouble == "hidden confounder" or np.all(np.abs(weights) > 0.05)
    is_related = np.abs(np.corrcoef(residuals) - np.eye(len(residuals))) > 0.02
    assert is_related.any() == problem.confounded.any() == (trouble == "hidden confounder")
    assert is_related[problem.confounded & ~problem.edges & ~problem.edges.T].all()
    assert all(abs(np.corrcoef(own[1:], own[:-1])[0, 1]) < 0.02 for own in residuals)


def test_an_experiment_moves_the_true_descendants_alone_even_round_a_loop():
    wanted = [*PLAIN, "feedback", "hard experiments", "huge table", "few variables"]
    problem = discovery.draw(0, wanted)
    graph, is_set = nx.DiGraph(problem.edges), problem.intervened.to_numpy()
    assert not nx.is_directed_acyclic_graph(graph)
    for node in np.flatnonzero(is_set.any(0)):
        test = stats.ttest_ind(problem.values[is_set[:, node]], problem.values[~is_set.any(1)])
        assert set(np.flatnonzero(test.pvalue < 1e-4)) == nx.descendants(graph, node) | {node}


def test_hard_experiments_cut_hidden_variables_from_their_causes_and_a_lost_one_is_unread():
    wanted = [*PLAIN, "mixed experiments", "lost variable", "linear mixing", "many sensors"]
    problem = latent.draw(0, [*wanted, "few variables", "many rows", "plain units"])
    z = problem.z.to_numpy()
    for node in np.flatnonzero(problem.edges.any(0)):
        rows = z[problem.intervened.iloc[:, node]]
        is_cut = np.abs(slopes(rows[:, node], rows[:, problem.edges[:, node]])).max() < 0.1
        assert is_cut == problem.is_hard[node]
    is_read = np.abs(slopes(problem.x, z)).max(1) > 0.01
    assert list(problem.z.columns[~is_read]) == [problem.lost]
    np.testing.assert_allclose(
        slopes(problem.new_x, problem.new_z), slopes(problem.x, z), atol=0.01
    )


def test_a_true_image_keeps_its_case_under_a_tone_curve():
    problem = images.draw(0, ["clean", "own marks", "tone curve", "small", "few cases", "grey"])
    for before, after, unmarked in zip(
        problem.cases["image"], problem.truth, problem.unmarked, strict=True
    ):
        is_bright = before > np.quantile(before, 0.85)
        assert stats.spearmanr(before[is_bright], after[is_bright]).statistic > 0.95
        assert np.all(after >= unmarked) and 0 < np.mean(after > 1.2 * unmarked) < 0.05


def test_a_true_image_grows_with_its_cause():
    problem = images.draw(0, ["clean", "growth", "medium", "few cases", "grey", "8-bit", "aligned"])
    before, after = ((own > 50).sum((1, 2)) for own in (problem.cases["image"], problem.truth))
    rates = np.log(after / before) / (problem.settings - problem.cases["cause"])
    assert rates.min() > 0.25 and rates.std() < 0.03


def answered(family, seeds, wanted, time_limit=None):
    results = [random_problems.attempt(family, seed, wanted, time_limit) for seed in range(seeds)]
    figures = random_problems.summary(family, results)
    assert figures["refused"] == figures["crashed"] == 0, results
    return figures, max(result["badness"] for result in results)


def test_a_slice_of_effects():
    wanted = ["clean", "few rows", "few covariates", "no mediator", "no levels"]
    figures, worst = answered(effects, 2, wanted)
    assert worst < 3 and figures["median PEHE over boosted"] < 1


@pytest.mark.parametrize("way", ["adjustment", "front door", "not identified"])
def test_a_slice_of_hidden_causes(way):
    figures, worst = answered(hidden_causes, 1, ["clean", "few rows", "linear", "continuous", way])
    assert worst < 3 and figures["identify right"] == 1


def test_hidden_causes_among_mixed_kinds_are_fitted():
    figures = random_problems.summary(
        hidden_causes, [random_problems.attempt(hidden_causes, 6, [], None)]
    )
    assert figures["crashed"] == 0 and figures["identify right"] == 1


def test_a_slice_of_discovery():
    figures, _ = answered(discovery, 4, ["clean", "linear", "few variables", "usual rows"])
    assert figures["of them true"] > 0.93 and figures["SHD"] < figures["SHD of empty"] / 2


def test_a_slice_of_latent_discovery():
    wanted = [*PLAIN, "linear mixing", "hard experiments", "few variables", "usual rows"]
    figures, _ = answered(latent, 3, [*wanted, "many sensors"])
    assert figures["MCC"] > 0.97 and figures["of them true"] > 0.95


def test_a_slice_of_images():
    wanted = ["clean", "own marks", "lighting", "small", "few cases", "grey", "aligned"]
    figures, _ = answered(images, 1, wanted, time_limit=2)
    assert figures["that of regression"] < 0.5 and figures["tiny edit"] < 0.1


def test_the_command_reports_by_trait_and_names_the_worst_seeds(capsys, tmp_path):
    options = ["--seeds", "2", "--first-seed", "5", "--out", str(tmp_path / "scores.csv")]
    random_problems.main(["discovery", *options, "--trait", "clean", "few variables", "linear"])
    printed = capsys.readouterr().out
    assert "| all | 2 | 0 | 0 |" in printed and "- 5: " in printed and "- 6: " in printed
    assert list(pd.read_csv(tmp_path / "scores.csv")["seed"]) == [5, 6]
