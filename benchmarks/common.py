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


def image_options(parser, time_limit):
    """The options of every benchmark that fits the default image mechanism."""
    parser.add_argument("--time-limit", type=float, default=time_limit)
    parser.add_argument("--distil", action="store_true", help="also train the quick editor")
    parser.add_argument("--save")


def fit_images(graph, train, options, mechanism="FlowMatching", groups=None):
    """The fitted model and the seconds taken. It prints what the fit chose, and its verdicts."""
    import elsewise as ew

    settings = {"distil": True} if options.distil else {}
    model = ew.SCM(graph, {"image": getattr(ew.mechanisms, mechanism)(**settings)})
    _, seconds = timed(model.fit, train, time_limit=options.time_limit, groups=groups)
    if options.save:
        model.save(options.save)
    verdicts = model.summary().loc["image", "form":].to_dict()
    print(model.steps_taken, verdicts, f"fit {seconds:.0f} s", sep="\n", end="\n\n", flush=True)
    return model, seconds
