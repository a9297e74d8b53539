"""What the benchmarks share: timing, memory, tables and peers."""

import resource
import time
import warnings

warnings.simplefilter("ignore")


def timed(function, *arguments, **options):
    started = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - started


def peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def header(*names):
    row(*names)
    print("|" + "---|" * len(names))


def row(*cells):
    shown = (
        f"{cell:.3g}"
        if isinstance(cell, float) and abs(cell) < 1000
        else f"{cell:,.0f}"
        if isinstance(cell, float)
        else str(cell)
        for cell in cells
    )
    print("| " + " | ".join(shown) + " |", flush=True)


def fit_dowhy(graph, frame):
    """DoWhy-GCM with its automatic choice of mechanisms."""
    from dowhy import gcm

    gcm.config.disable_progress_bars()
    gcm.util.general.set_random_seed(0)
    model = gcm.InvertibleStructuralCausalModel(graph.copy())
    gcm.auto.assign_causal_mechanisms(model, frame)
    gcm.fit(model, frame)
    return model
