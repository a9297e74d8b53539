import io
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import bars, chain_frame, mixed_frame

import elsewise as ew
from elsewise.data.writers import write_dataset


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
    write_dataset(seen, tmp_path / "seen")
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
    ],
)
def test_bad_input_exits_with_two_and_no_traceback(run, mixed_model, command, message):
    mixed_model.save("model")
    mixed_frame(20).to_csv("cases.csv")
    code, _, errors = run(*command.split())
    assert code == 2 and message in errors and "Traceback" not in errors


def test_help_has_examples_and_loads_nothing_heavy():
    script = "import sys, elsewise.cli as cli; cli.app(['fit', '--help'], standalone_mode=False); print(sorted({'torch', 'pandas'} & set(sys.modules)))"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert "Example: elsewise fit" in output and output.endswith("[]\n")


def test_the_demo_writes_a_model_and_a_self_contained_page(run, tmp_path):
    assert run("demo", "--out", "out", "--rows", 50, "--time-limit", 2)[0] == 0
    page = (tmp_path / "out" / "digits.html").read_text()
    assert set(re.findall(r'(?:src|href)="(\w+):', page)) == {"data"} and page.count("<img") == 7
    assert ew.load("out/digits.safetensors").sample(1)["image"].shape == (1, 28, 28)
