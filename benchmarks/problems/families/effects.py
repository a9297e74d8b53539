"""Studies of a treatment `t` and an outcome `y`, in which every confounder is measured.

The treatment raises the outcome, and confounding makes it seem to do more, so that the biases of
different problems do not cancel.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import elsewise as ew
from problems.forms import NOISE_WEIGHTS, NOISES, PILOT_ROWS, shared_within, signed, surface
from problems.interval_scores import interval_figures, interval_scores, regression
from problems.layout import ROW_ORDERS, UNITS, row_order, units
from problems.traits import Menu, Traits, size, which

ROWS = {
    "few rows": (200, 600),
    "usual rows": (600, 5000),
    "many rows": (5000, 50_000),
    "huge table": (50_001, 150_000),
    "million rows": (10**6, 10**6),
}
COVARIATES = {"few covariates": (1, 7), "many covariates": (8, 25), "wide table": (40, 100)}
LEVELS = {"no levels": (1, 1), "few levels": (3, 20), "many levels": (21, 300)}
FORMS = {"linear": 1, "curved": 1, "interacting": 1}
CONFOUNDING = {"trial": 0.0, "confounded": 0.9, "weak overlap": 2.2}
MENU = Menu(
    aspects=[
        dict(zip(ROWS, (30, 60, 8, 2, 0), strict=True)),
        dict(zip(COVARIATES, (70, 28, 2), strict=True)),
        dict(zip(LEVELS, (6, 3, 1), strict=True)) | {"panel": 0.5},
        FORMS,
        {"confounded": 7, "trial": 2, "weak overlap": 1},
        {"two arms": 7, "three arms": 1, "dose": 2},
        {"real outcome": 5, "yes-or-no outcome": 3, "positive outcome": 1, "count outcome": 1},
        {"varying effect": 2, "constant effect": 1, "unexplained responses": 1},
        {"no mediator": 3, "mediator": 1},
        NOISE_WEIGHTS | {"changing spread": 2, "rare losses": 0.5},
        ROW_ORDERS,
        UNITS,
    ],
    troubles=[
        dict.fromkeys(["missing cells", "missing confounder", "missing mediator"], 0.05)
        | dict.fromkeys(["missing outcome", "dropout", "one missing cell", "censoring"], 0.03),
        {"groups": 0.1, "undeclared groups": 0.03, "sampling weights": 0.04},
    ],
    needs={
        "dropout": ["mediator"],
        "missing mediator": ["mediator"],
        "censoring": ["positive outcome"],
        "rare losses": ["real outcome"],
        "panel": ["usual rows"],
    },
)
CASES = 50
_POPULATION, _DRAWS_A_CASE, _NOISES = 200_000, 4000, 3


class Population:
    """The equations of one study. A row of `x` has the covariates, and then a level's number."""

    def __init__(self, traits: Traits, rows: int, generator: np.random.Generator) -> None:
        self.traits, count = traits, size(COVARIATES, traits, generator)
        levels = min(rows // 4, 1000) if "panel" in traits else size(LEVELS, traits, generator)
        self.level_effects = generator.normal(size=min(levels, rows // 4)) * (levels > 1)
        self.loadings = generator.uniform(-0.7, 0.7, count) * generator.integers(2)
        self.kinds = generator.choice(["real", "skewed", "yes or no"], count, p=[0.6, 0.2, 0.2])
        self.kinds[0] = "real"
        pilot, form = self.covariates(PILOT_ROWS, generator), which(FORMS, traits)

        def function(inputs: int):
            is_used = generator.permutation(count) < inputs
            return surface(pilot, np.append(signed(count, generator) * is_used, 0), form, generator)

        self.confounder, self.prognosis = function(6), function(12)
        self.modifier, self.interim = function(3), function(2)
        self.effect, self.offset = generator.uniform(0.3, 1), generator.uniform(-0.8, 0.3)

    def covariates(self, rows: int, generator: np.random.Generator) -> np.ndarray:
        own, shared = generator.normal(size=(rows, len(self.kinds))), generator.normal(size=rows)
        x = own * np.sqrt(1 - self.loadings**2) + np.outer(shared, self.loadings)
        x[:, self.kinds == "skewed"] = np.exp(x[:, self.kinds == "skewed"] / 2)
        x[:, self.kinds == "yes or no"] = x[:, self.kinds == "yes or no"] > 0.3
        return np.column_stack([x, generator.permutation(rows) % len(self.level_effects)])

    def risk(self, x: np.ndarray) -> np.ndarray:
        """What raises both the treatment and the outcome."""
        return self.confounder(x) + 0.7 * self.level_effects[x[:, -1].astype(int)]

    def treatment(self, x: np.ndarray, noise: np.ndarray) -> np.ndarray:
        urge = CONFOUNDING[which(CONFOUNDING, self.traits)] * self.risk(x) / 1.7 + noise
        if "dose" in self.traits:
            return urge + 0.5
        return 1.0 * np.digitize(urge, [-0.4, 0.7] if "three arms" in self.traits else [0.2])

    def outcomes(
        self, x: np.ndarray, t: np.ndarray | float, noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The mediator and the outcome. `noise` is standard normal, and (3, ..., rows)."""
        traits, risk = self.traits, self.risk(x)
        amount = t if "linear" in traits else np.tanh(t) / np.tanh(1)
        gain = self.effect + 0.6 * self.modifier(x) * ("constant effect" not in traits)
        gain = gain + 0.8 * noise[2] * ("unexplained responses" in traits)
        mediator = 0.8 * amount + 0.5 * self.interim(x) + noise[1]
        own = NOISES[which(NOISES, traits) or "normal noise"](noise[0])
        if "changing spread" in traits:
            own = own * np.exp(0.4 * np.tanh(risk) + 0.3 * np.tanh(t))
        if "rare losses" in traits:
            own = own - 40 * (noise[0] < -2.75 - 0.5 * np.tanh(t))
        y = self.offset + 0.8 * risk + 0.7 * self.prognosis(x) + gain * amount + own
        y = y + 0.7 * mediator * ("mediator" in traits)
        if "yes-or-no outcome" in traits:
            return mediator, 1.0 * (y > 0.5)
        if "count outcome" in traits:
            return mediator, np.floor(2 * np.logaddexp(0, y))
        return mediator, np.exp(4 * np.tanh(y / 10)) if "positive outcome" in traits else y

    def effects(self, x: np.ndarray, draws: int, generator: np.random.Generator) -> np.ndarray:
        """Each row's mean effect of t = 1 against t = 0, over antithetic draws of its noise."""
        noise = generator.normal(size=(_NOISES, draws // 2, len(x)))
        noise = np.concatenate([noise, -noise], 1)
        return (self.outcomes(x, 1.0, noise)[1] - self.outcomes(x, 0.0, noise)[1]).mean(0)


@dataclass(frozen=True)
class EffectProblem:
    """A method may see `frame`, `graph`, `kinds`, `options`, `arms` and `cases`.

    Attributes:
        options: For `fit`.
        arms: The treatment's two values to compare.
        effect: The population's average effect, on the true time if the outcome is censored.
        cases: New rows of covariates, whose mean effects are `conditional_effects`.
        own_effects: For each row of `frame`, what the treatment does to that very case.
        complete: `frame` before any cell went missing or was censored.
    """

    traits: Traits
    frame: pd.DataFrame
    graph: str
    kinds: dict[str, str]
    options: dict[str, str]
    arms: tuple[float, float]
    effect: float
    cases: pd.DataFrame
    conditional_effects: np.ndarray
    own_effects: np.ndarray
    complete: pd.DataFrame


def draw(seed: int, wanted: Iterable[str] = ()) -> EffectProblem:
    traits, generator = MENU.draw(seed, wanted), np.random.default_rng([seed, 1])
    rows = size(ROWS, traits, generator)
    population = Population(traits, rows, generator)
    x, extra, noise = _recruit(population, rows, generator)
    t = population.treatment(x, noise[_NOISES])
    mediator, y = population.outcomes(x, t, noise[:_NOISES])
    new = population.covariates(max(CASES, len(population.level_effects)), generator)[:CASES]
    factors, offsets = units(x.shape[1] + 1, traits, generator)

    def table(x: np.ndarray) -> pd.DataFrame:
        columns = {
            f"x{place}": own > 0 if kind == "yes or no" else own * factors[place] + offsets[place]
            for place, (kind, own) in enumerate(zip(population.kinds, x.T, strict=False))
        }
        sites = {} if "no levels" in traits else {"site": [f"s{own:.0f}" for own in x[:, -1]]}
        return pd.DataFrame(columns | sites)

    covariates, cases = table(x), table(new)
    is_plain = traits.isdisjoint(["real outcome", "positive outcome"])
    unit, dose_unit = 1 if is_plain else factors[-1], factors[-2] if "dose" in traits else 1
    frame = covariates.assign(t=t * dose_unit if "dose" in traits else t.astype(int))
    frame = frame.assign(m=mediator) if "mediator" in traits else frame
    frame["y"] = y * unit + offsets[-1] * ("real outcome" in traits)
    causes = ", ".join(covariates)
    graph = f"{causes}, t -> y" + f"; {causes} -> t" * ("trial" not in traits)
    graph += f"; {causes}, t -> m; m -> y" * ("mediator" in traits)
    kinds = {"site": "categorical"} if "site" in frame else {}
    kinds |= {"t": "categorical"} if "three arms" in traits else {}
    kinds |= {"y": "count"} if "count outcome" in traits else {}
    options = {"groups": "group"} if "groups" in traits else {}
    options |= {"weights": "weight"} if "sampling weights" in traits else {}
    frame = frame.assign(**extra)
    order = row_order(t > 0.5 if "dose" in traits else t, traits, generator)
    seen = _with_gaps(frame, traits, x[:, 0], t, mediator, y, generator)
    treated, control = (population.outcomes(x, arm, noise[:_NOISES])[1] for arm in (1.0, 0.0))
    everyone = population.covariates(_POPULATION, generator)
    return EffectProblem(
        traits,
        seen.iloc[order, generator.permutation(seen.shape[1])].reset_index(drop=True),
        graph,
        kinds,
        options,
        (dose_unit, 0),
        unit * population.effects(everyone, 2 if rows < 20_000 else 20, generator).mean(),
        cases,
        unit * population.effects(new, _DRAWS_A_CASE, generator),
        unit * (treated - control)[order],
        frame.iloc[order].reset_index(drop=True),
    )


def _recruit(
    population: Population, rows: int, generator: np.random.Generator
) -> tuple[np.ndarray, dict[str, np.ndarray], np.ndarray]:
    """The study's covariates, its columns of groups or weights, and its noises."""
    noise = generator.normal(size=(_NOISES + 1, rows))
    if "sampling weights" in population.traits:
        x = population.covariates(4 * rows, generator)
        chance = 0.1 + 0.8 * expit(2 * population.modifier(x))
        chosen = np.flatnonzero(generator.random(len(x)) < chance)[:rows]
        return x[chosen], {"weight": 1 / chance[chosen]}, noise[:, : len(chosen)]
    x = population.covariates(rows, generator)
    if population.traits.isdisjoint(["groups", "undeclared groups"]):
        return x, {}, noise
    groups = np.arange(rows) // generator.integers(3, 9)
    noise = shared_within(groups, _NOISES + 1, generator).T
    noise[_NOISES] = generator.normal(size=rows)[groups]
    return x, {"group": groups}, noise


def _with_gaps(
    frame: pd.DataFrame,
    traits: Traits,
    first: np.ndarray,
    t: np.ndarray,
    mediator: np.ndarray,
    y: np.ndarray,
    generator: np.random.Generator,
) -> pd.DataFrame:
    """Cells go missing at random: their chance depends only on cells that stay."""
    frame, side, height = frame.copy(), np.where(t > 0.5, 1, -1), (y - y.mean()) / y.std()
    reasons = {
        "missing confounder": ("x0", side * height),
        "missing mediator": ("m", side * height),
        "missing outcome": ("y", side * first),
        "dropout": ("y", side * (mediator - mediator.mean())),
    }
    if trait := which(reasons, traits):
        column, reason = reasons[trait]
        frame[column] = frame[column].mask(generator.random(len(y)) < expit(1.5 * reason - 1.5))
    if "missing cells" in traits:
        for column in frame.columns.difference(["t", "group", "weight"]):
            frame[column] = frame[column].mask(generator.random(len(y)) < 0.2)
    if "one missing cell" in traits:
        frame.loc[generator.integers(len(y)), "x0"] = np.nan
    if "censoring" in traits:
        end = generator.exponential(3 * frame["y"].mean(), len(y))
        frame = frame.assign(ended=frame["y"] <= end, y=np.minimum(frame["y"], end))
    return frame


def score(problem: EffectProblem, time_limit: float | None = None) -> dict[str, float]:
    """The baselines are least squares, and a linear and a boosted T-learner."""
    kinds = problem.kinds | ({"y": ew.Duration(event="ended")} if "ended" in problem.frame else {})
    data, (treated, control) = ew.Dataset(problem.frame, kinds=kinds), problem.arms
    model = ew.SCM(problem.graph).fit(data, time_limit=time_limit, **problem.options)
    question = "y", {"t": treated}, {"t": control}
    answer = ew.effect(model, data, *question)
    table = ew.conditional_effects(model, problem.cases, *question).table
    truth, frame = problem.conditional_effects, problem.frame[[*problem.cases, "t", "y"]]
    frame = frame[frame["t"] < 2] if "three arms" in problem.traits else frame
    frame = frame.astype({name: float for name in frame if name != "site"})
    baseline = np.multiply(regression(frame, "y", "t"), treated)
    pehe = np.sqrt(np.mean((table["estimate"] - truth) ** 2))
    scores = interval_scores(answer.table.iloc[0], baseline, problem.effect)
    scores["conditional covered"] = _covered(table, truth)
    own = ew.individual_effects(model, data[:CASES], *question).table
    scores["individual covered"] = _covered(own, problem.own_effects[:CASES])
    scores["warned"] = float(bool(model.diagnostics or answer.diagnostics))
    learners = {
        "linear": make_pipeline(StandardScaler(), LinearRegression()),
        "boosted": HistGradientBoostingRegressor(max_iter=50, max_depth=3, random_state=0),
    }
    for name, learner in learners.items():
        errors = _t_learner(learner, frame, problem) - truth
        scores[f"PEHE over {name}"] = pehe / np.sqrt(np.mean(errors**2))
    return scores


def _covered(table: pd.DataFrame, truth: np.ndarray) -> float:
    return np.mean((table["low"] <= truth) & (truth <= table["high"]))


def _t_learner(learner, frame: pd.DataFrame, problem: EffectProblem) -> np.ndarray:
    """One fit for each arm, with gaps filled by means. A dose gets one fit, as an input."""
    frame, cases = frame.dropna(subset="y"), problem.cases
    x = pd.get_dummies(pd.concat([frame[list(cases)], cases]), dtype=float).astype(float)
    x = x.fillna(x.mean()).to_numpy()
    x, new, (t, y) = x[: len(frame)], x[len(frame) :], frame[["t", "y"]].to_numpy().T
    y, unit = (y - y.mean()) / y.std(), y.std()
    if "dose" in problem.traits:
        learner.fit(np.c_[x, t], y)
        arms = [learner.predict(np.c_[new, np.full(len(new), arm)]) for arm in problem.arms]
    else:
        arms = [learner.fit(x[t == arm], y[t == arm]).predict(new) for arm in problem.arms]
    return unit * (arms[0] - arms[1])


def figures(scores: pd.DataFrame) -> dict[str, float]:
    return interval_figures(scores) | {
        "conditional covered": scores["conditional covered"].mean(),
        "individual covered": scores["individual covered"].mean(),
        "median PEHE over linear": scores["PEHE over linear"].median(),
        "median PEHE over boosted": scores["PEHE over boosted"].median(),
    }
