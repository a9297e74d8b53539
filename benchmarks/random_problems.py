"""Elsewise on problems that nobody chose, beside a simple baseline, overall and by trait.

python benchmarks/random_problems.py FAMILY [--seeds N] [--first-seed K] [--trait TRAIT ...]

A seed and the same --trait options always give the same problem.
"""

import argparse
import time
import traceback
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd

import elsewise as ew
from common import header, row
from problems.families import FAMILIES


def attempt(family, seed, wanted=(), time_limit=None):
    """One problem's scores, or the refusal or crash that came in their place."""
    problem, started = family.draw(seed, wanted), time.process_time()
    try:
        scores = family.score(problem, time_limit)
    except ew.InputError as error:
        scores = {"refused": str(error)}
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        place = [frame for frame in frames if "site-packages" not in frame.filename][-1]
        scores = {"crashed": f"{error!r} at {Path(place.filename).name}:{place.lineno}"}
    seconds = time.process_time() - started
    return {"seed": seed, "traits": sorted(problem.traits), "seconds": seconds} | scores


class Scores(pd.DataFrame):
    """A score that no problem gave reads as missing."""

    def __getitem__(self, key):
        if isinstance(key, str | list):
            names = [key] if isinstance(key, str) else key
            return pd.DataFrame(self).reindex(columns=names)[key]
        return super().__getitem__(key)


def summary(family, results):
    scores = Scores(results)
    counts = {name: int(scores[name].count()) for name in ("refused", "crashed")}
    seconds = {"CPU s each": scores["seconds"].mean()}
    return {"problems": len(results)} | counts | family.figures(scores) | seconds


def report(family, results, worst=5):
    by_trait = defaultdict(list)
    for result in results:
        for trait in result["traits"]:
            by_trait[trait].append(result)
    overall = summary(family, results)
    header("trait", *overall)
    row("all", *overall.values())
    for trait in family.MENU.names:
        if 0 < len(by_trait[trait]) < len(results):
            row(trait, *summary(family, by_trait[trait]).values())
    answered = [result for result in results if "badness" in result]
    print("\nThe worst seeds:")
    for result in sorted(answered, key=lambda own: -np.nan_to_num(own["badness"], nan=np.inf))[
        :worst
    ]:
        numbers = (
            f"{name} {value:.3g}" for name, value in list(result.items())[3:] if np.isscalar(value)
        )
        print(f"- {result['seed']}: {', '.join(numbers)}\n  ({', '.join(result['traits'])})")
    for result in results:
        for failure in {"refused", "crashed"} & set(result):
            print(f"- {result['seed']} {failure}: {result[failure][:200]}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("--seeds", type=int, default=20, help="how many problems")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument(
        "--trait",
        action="extend",
        nargs="+",
        default=[],
        help='give every problem this trait; "clean" keeps out the troubles that are not named',
    )
    parser.add_argument("--time-limit", type=float, help="seconds a fit; 60 for images")
    parser.add_argument("--list", action="store_true", help="print the family's traits and stop")
    parser.add_argument("--out", type=Path, help="a CSV file with a row for each problem")
    options = parser.parse_args(arguments)
    family, results = FAMILIES[options.family], []
    if options.list:
        for kind, groups in {
            "one": family.MENU.aspects,
            "at most one": family.MENU.troubles,
        }.items():
            print(*(f"{kind} of: {'; '.join(group)}" for group in groups), sep="\n")
        return
    try:
        family.MENU.draw(0, options.trait)
    except ValueError as error:
        parser.error(str(error))
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        results.append(attempt(family, seed, options.trait, options.time_limit))
        if options.out:
            pd.DataFrame(results).to_csv(options.out, index=False)
    report(family, results)


if __name__ == "__main__":
    main()
