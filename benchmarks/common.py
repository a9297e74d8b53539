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
    parser.add_argument(
        "--without",
        action="append",
        default=[],
        choices=["mean", "pattern", "gain", "deformation", "flow", "editor"],
        help="leave a part of the mechanism out",
    )
    parser.add_argument("--save")


def fit_images(graph, train, options, mechanism="FlowMatching"):
    """The fitted model and the seconds taken. It prints what the fit chose."""
    import elsewise as ew
    from elsewise.mechanisms.image.parent_effects import ImageEffects

    ImageEffects.parts -= set(options.without)
    settings = {"distil": False} if "editor" in options.without else {}
    model = ew.SCM(graph, {"image": getattr(ew.mechanisms, mechanism)(**settings)})
    _, seconds = timed(model.fit, train, time_limit=options.time_limit)
    if "flow" in options.without:
        model.mechanisms["image"].flow_edits.fill_(False)
    if options.save:
        model.save(options.save)
    print(
        model, model.steps_taken, model.mechanisms["image"].achieved_edits(), sep="\n", end="\n\n"
    )
    return model, seconds
