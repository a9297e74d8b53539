import io
import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import bars, chain_frame, mixed_frame

import elsewise as ew
from elsewise.io.experiment_files import read_experiments
from elsewise.io.writers import write
from elsewise.simulate.latent import decoder_bcd_problem


def test_fit_then_whatif(run, tmp_path):
    frame = chain_frame(500)
    frame.to_csv("chain.csv", index=False)
    assert run("fit", "chain.csv", "--graph", "x -> m -> y", "--out", "model")[0] == 0
    code, output, _ = run("whatif", "model", "chain.csv", "--do", "x+=1", "--do", "y=0")
    answer = pd.read_csv(io.StringIO(output))
    assert code == 0 and (answer["y"] == 0).all()
    np.testing.assert_allclose(answer["m"] - frame["m"], 1, atol=0.15)


def test_whatif_takes_labels_and_draws(run, mixed_model):
    mixed_model.save("model")
    mixed_frame(4).to_csv("cases.csv")
    assert (
        run(
            "whatif",
            "model",
            "cases.csv",
            "--do",
            "site=North",
            "--do",
            "treated=1",
            "--draws",
            2,
            "--out",
            "out.csv",
        )[0]
        == 0
    )
    answer = pd.read_csv("out.csv")
    assert answer["row"].tolist()[:3] == ["p0", "p0", "p1"] and answer["draw"].tolist()[:3] == [
        0,
        1,
        0,
    ]
    assert set(answer["site"]) == {"north"} and set(answer["treated"]) == {1}


def test_whatif_writes_images_that_read_opens(run, bars_model, tmp_path):
    bars_model.save("model")
    seen = bars(3)[0]
    write(seen, tmp_path / "seen")
    assert run("whatif", "model", "seen", "--do", "height=4", "--out", "taller")[0] == 0
    assert np.array_equal(
        ew.read("taller")["image"], bars_model.counterfactual(seen, {"height": 4})["image"]
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit nowhere.csv --graph age->score --out new", "no file"),
        ("fit cases.csv --graph age->scor --out new", "Did you mean 'score'"),
        ("fit cases.csv --graph age->score --out no/folder", "missing or read-only"),
        ("fit cases.csv --graph age->score --out cases.csv", "overwrite an input"),
        ("fit cases.csv --graph age->score --out new --kind age=0:1", "outside its support"),
        ("whatif cases.csv cases.csv --do age=1", "not an Elsewise model"),
        ("whatif model cases.csv --do age", "Write it like"),
        ("whatif model cases.csv --do age=old", "not a number"),
        ("whatif model cases.csv --do site+=1", "no meaning"),
        ("whatif model cases.csv --do age=1 --do age=2", "twice"),
        ("whatif model cases.csv --do age=1 --out a.png", "End it in"),
        ("whatif model cases.csv --do age=1 --kind age=-999:999", "--kind cannot make it"),
        ("whatif model cases.csv --do age=1 --kind age=real --kind age=count", "twice"),
        ("check model cases.csv --sheet 2025", "applies only to a workbook"),
        ("fit cases.csv --graph age->score --out new --resize 8", "a folder of images"),
        ("fit cases.csv --graph model --out new --ensemble 5", "--ensemble does not apply"),
        ("discover cases.csv --latent --transform none", "--transform"),
        ("discover cases.csv --time-limit 0", "only with --latent"),
    ],
)
def test_bad_input_exits_with_two_and_no_traceback(run, mixed_model, command, message):
    mixed_model.save("model")
    mixed_frame(20).to_csv("cases.csv")
    code, _, errors = run(*command.split())
    assert code == 2 and message in errors and "Traceback" not in errors


def test_help_has_examples_and_loads_nothing_heavy():
    script = (
        "import sys, elsewise.cli as cli; cli.app(['fit', '--help'], standalone_mode=False); "
        "print(sorted({'torch', 'pandas'} & set(sys.modules)))"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert "Example: elsewise fit" in output and output.endswith("[]\n")


def test_the_demo_writes_a_model_and_a_self_contained_page(run, tmp_path):
    assert run("demo", "--out", "out", "--rows", 50, "--time-limit", 2)[0] == 0
    page = (tmp_path / "out" / "digits.html").read_text()
    assert set(re.findall(r'(?:src|href)="(\w+):', page)) == {"data"} and page.count("<img") == 7
    assert ew.load("out/digits.safetensors").sample(1)["image"].shape == (1, 28, 28)


def test_discover_fit_whatif_check(run, tmp_path):
    chain_frame(300).assign(who=[f"p{row}" for row in range(300)]).to_csv("chain.csv", index=False)
    chain_frame(300, seed=1).to_csv("other.csv", index=False)
    assert "like an ID" in run("discover", "chain.csv")[2]
    outputs = [f"--out=found.{ending}" for ending in ("safetensors", "csv", "png", "dot", "html")]
    assert run("discover", "chain.csv", "--ignore", "who", "--tiers", "x; m, y", *outputs)[0] == 0
    assert set(ew.read_graph("found.dot").edges) == {("x", "m"), ("m", "y")}
    assert pd.read_csv("found.csv")["weight"][:2].tolist() == pytest.approx([1, 1], abs=0.15)
    assert "not a fitted model" in run("whatif", "found.safetensors", "other.csv", "--do", "x=1")[2]
    assert run("fit", "chain.csv", "--graph", "found.safetensors", "--out", "model")[0] == 0
    assert (
        len(run("whatif", "model", "other.csv", "--do", "x=1", "--draws", 3)[1].splitlines()) == 901
    )
    code, output, _ = run("check", "model", "other.csv", "--out", "report.html")
    assert (
        code == 0
        and "flagged" not in output
        and "What data cannot test" in (tmp_path / "report.html").read_text()
    )


@pytest.mark.parametrize("form", ["npz", "folder"])
def test_discover_latent_then_whatif(run, tmp_path, form):
    problem = decoder_bcd_problem(0, observational=100, interventional=400)
    if form == "npz":
        np.savez(
            "data.npz",
            x=problem.x,
            names=problem.scm.names,
            intervened=problem.intervened,
            values=problem.values,
            notes=[{}],
        )
    else:
        write(
            ew.Dataset(problem.values, arrays={"image": problem.x.reshape(-1, 2, 5)}),
            tmp_path / "data",
        )
    data = "data.npz" if form == "npz" else "data"
    assert run("discover", data, "--latent", "--out", "hidden")[0] == 0
    assert set(ew.load("hidden").best().edges) == set(problem.scm.graph.edges)
    root = problem.scm.names[problem.scm.order[0]]
    assert run("whatif", "hidden", data, "--do", f"{root}+=1", "--out", "after.npz")[0] == 0
    after = ew.read("after.npz").to_frame()[problem.scm.names]
    was_set = problem.intervened.assign(**{root: False})
    np.testing.assert_allclose(after[root], problem.z[root] + 1, atol=1e-6)
    np.testing.assert_allclose(after[was_set], problem.values[was_set])


def test_the_latent_demo_writes_its_page(run, tmp_path):
    assert run("demo", "latent", "--out", "out", "--rows", 400, "--time-limit", 6)[0] == 0
    assert "The latent variables" in (tmp_path / "out" / "latent.html").read_text()
    assert ew.load("out/latent.safetensors").encode(np.load("out/latent.npz")["image"]).shape == (
        400,
        4,
    )


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--decimal ,", "applies only to"),
        ("--split train", "applies only to"),
        ("--intervened target", "array of targets"),
        ("--kind a=count", "--kind does not apply"),
        ("--ignore x", "needs 'x'"),
    ],
)
def test_a_file_of_experiments_refuses_what_it_cannot_act_on(run, option, message):
    np.savez("data.npz", x=np.ones((4, 3)), names=["a", "b"], intervened=np.eye(4, 2))
    code, _, errors = run("discover", "data.npz", "--latent", *option.split())
    assert code == 2 and message in errors


def test_experiments_take_their_targets_and_missing_values_from_the_options(tmp_path):
    frame = pd.DataFrame({"a": [1.5, 2.5, -999], "target": ["", "a", "a"]})
    write(ew.Dataset(frame, arrays={"image": np.ones((3, 4, 4))}), tmp_path / "folder")
    was_set = [[False], [True], [True]]
    np.savez(
        tmp_path / "a.npz", x=np.ones((3, 2)), names=["a"], intervened=was_set, values=frame[["a"]]
    )
    for data in (
        read_experiments(tmp_path / "folder", intervened="target", missing=("-999.0",)),
        read_experiments(tmp_path / "a.npz", missing=("-999",)),
    ):
        assert data.intervened["a"].tolist() == [False, True, True]
        np.testing.assert_equal(data["a"], [np.nan, 2.5, np.nan])


def test_whatif_takes_the_kinds_that_the_model_was_fitted_with(run):
    chain_frame(100).to_csv("chain.csv", index=False)
    kind = ["--kind", "x=-99:99"]
    assert run("fit", "chain.csv", "--graph", "x", "--out", "model", *kind)[0] == 0
    assert run("whatif", "model", "chain.csv", "--do", "x=1", *kind)[0] == 0


WRONG_PATHS = [
    "fit gone.csv --graph a->b --out new",
    "fit here.csv --graph gone.dot --out new",
    "fit here.csv --graph gone.safetensors --out new",
    "fit here.csv --graph a->b --out gone/new",
    "whatif gone here.csv --do a=1",
    "whatif here gone.csv --do a=1",
    "whatif here here.csv --do a=1 --out gone/new.csv",
    "whatif here here.csv --do a=1 --out gone/folder",
    "discover gone.csv",
    "discover gone.npz --latent",
    "discover here.csv --out gone/new.png",
    "check gone here.csv",
    "check here gone.csv",
    "check here here.csv --out gone/new.html",
    "explore gone here.csv",
    "explore here gone.csv",
    "demo --out here/gone",
]
RUN_EACH = """
import json, sys
from elsewise.cli import main

for command in sys.argv[1:]:
    sys.argv = ["elsewise", *command.split()]
    try:
        main()
    except SystemExit as stop:
        print(json.dumps([stop.code, sorted({"numpy", "pandas", "torch"} & set(sys.modules))]))
"""


def test_a_wrong_path_is_reported_before_any_heavy_library_loads(tmp_path):
    (tmp_path / "here").touch()
    (tmp_path / "here.csv").write_text("a,b\n1,2\n3,4\n")
    # Only the data can show that this word is not a graph of one variable.
    no_ending = "fit here.csv --graph gone --out new"
    program = [sys.executable, "-c", RUN_EACH, *WRONG_PATHS, no_ending]
    result = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True)
    *outcomes, last = map(json.loads, result.stdout.splitlines())
    assert outcomes == [[2, []] for _ in WRONG_PATHS] and last == [2, ["numpy", "pandas"]]
    errors = result.stderr.splitlines()
    assert len(errors) == len(WRONG_PATHS) + 1 and all("gone" in error for error in errors)


def test_whatif_reads_by_the_models_kinds_and_keeps_other_columns(run):
    frame = chain_frame(60).assign(site=["01", "NA", "10"] * 20, id=range(100, 160))
    train = ew.Dataset(frame.assign(x=frame["x"].abs()), kinds={"site": "categorical"})
    ew.SCM("site, x -> y").fit(train).save("model")
    frame[:3].assign(x=[1, -0.01, 2]).to_csv("cases.csv", index=False)
    code, output, errors = run("whatif", "model", "cases.csv", "--do", "site=01")
    assert code == 0 and "below zero in row 1 " in errors and "--kind x=real" in errors
    assert output.splitlines()[0].endswith(",m,id,intervened") and output.endswith(",102,site\n")


def test_a_result_never_replaces_another_type_of_file_or_part_of_its_input(
    run, tmp_path, bars_model
):
    bars_model.save("model")
    write(bars(10)[0], tmp_path / "scans")
    (tmp_path / "notes.csv").write_text("keep,me\n")
    for command in (
        "fit scans --graph height --out notes.csv",
        "check model scans --out notes.csv",
        "discover scans --out scans/metadata.csv",
    ):
        code, _, errors = run(*command.split())
        assert code == 2 and "Choose another name" in errors


def test_names_may_be_integers_or_have_decomposed_accents():
    frame = chain_frame(200).set_axis([0, "a\u0302ge", 2], axis=1)
    model = ew.SCM([(0, "âge")]).fit(frame)
    assert ew.effect(model, frame, "a\u0302ge", {0: 1}, {0: 0}).table.iloc[0, 0] > 0.7
    data, graph = ew.Dataset(frame), ew.SCM("0 <-> a\u0302ge").graph
    assert data.names == ["0", "âge", "2"] and "a\u0302ge" in data and list(graph) == ["0", "âge"]
