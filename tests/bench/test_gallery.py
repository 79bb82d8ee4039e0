import json
import re
import shutil

import pytest

from tests.manual import ROOT
from warpwave.bench.results import Report, Result, Row
from warpwave.cli.main import main

pytest.importorskip("matplotlib")
from PIL import Image

from warpwave.bench import cells

RESULTS = ROOT / "docs/results"


def source_of(path):
    with Image.open(path) as picture:
        return picture.info["Source"]


def edited_copy(name, path, edit):
    document = json.loads((RESULTS / name).read_text())
    edit(document)
    path.write_text(json.dumps(document))


def test_the_committed_pictures_are_those_of_the_committed_reports(tmp_path):
    for path in RESULTS.glob("*.json"):
        shutil.copy(path, tmp_path)
    assert main(["bench", "charts", str(tmp_path)]) == 0
    drawn, committed = ({path.name: source_of(path) for path in x.glob("*.png")} for x in (tmp_path, RESULTS))
    assert drawn == committed, "run `warpwave bench charts docs/results`"
    shown = re.findall(r"!\[.*?\]\(docs/results/(.*?)\)", (ROOT / "README.md").read_text())
    assert sorted(shown) == [name for name in sorted(drawn) if "cells" in name]


def test_a_changed_result_changes_the_digest(tmp_path):
    edited_copy("decode.json", tmp_path / "a.json", lambda x: x["rows"][0]["results"]["warpwave"].update(value=1.0))
    assert main(["bench", "charts", str(tmp_path)]) == 0
    assert source_of(tmp_path / "decode-cells.png") != source_of(RESULTS / "decode-cells.png")


def test_every_case_has_a_cell_won_lost_or_not_timed():
    def row(dim, length, **values):
        results = {name: Result(name == "hopper", "ok" if x else "wrong", x) for name, x in values.items()}
        return Row("dense", "", {"dim": dim, "length": length, "causal": False}, "forward", "TFLOP/s", results)

    rows = [
        row(64, 1024, hopper=300, cudnn=200, flash=100),
        row(64, 512, hopper=99, cudnn=50, flash=100),
        row(256, 512, hopper=None, cudnn=50, flash=100),
    ]
    (axes,) = cells.draw("", cells.attention(Report("attention", "", "", {}, rows))).axes
    assert [text.get_text() for text in axes.texts] == ["0.99", "1.50", "not timed", "not timed"]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["512", "1k"]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["hopper, dim 64", "hopper, dim 256"]
    lost, won, *blank = axes.collections[0].get_array().reshape(4, 4)
    assert lost[0] > lost[2] and won[2] > won[0] and all(colour[0] == colour[2] for colour in blank)


def test_a_time_is_held_against_the_shortest_of_the_peers():
    results = {"warpwave": Result(True, value=4), "act-order": Result(True, value=1)}
    results |= {"int4pack": Result(False, value=8), "bf16": Result(False, value=3), "gemlite": Result(False, "skipped")}
    row = Row("speed", "", {"model": "8b", "projection": "o"}, "1 row", "us", results)
    (panel,) = cells.matmul(Report("matmul", "", "", {}, [row]))
    assert panel == ("Llama 3, beside int4pack and unpacked bf16", {("1 row", "8b\no"): pytest.approx(0.75)})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda x: None, "both have peers, dim 64, 1 x 4k"),
        (lambda x: x["machine"].update(gpu="Another"), "cannot show both"),
        (lambda x: x.pop("rows"), "b.json is not a warpwave benchmark report"),
    ],
)
def test_reports_that_cannot_share_a_chart_are_refused(tmp_path, capsys, edit, message):
    shutil.copy(RESULTS / "decode.json", tmp_path / "a.json")
    edited_copy("decode.json", tmp_path / "b.json", edit)
    assert main(["bench", "charts", str(tmp_path)]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("*.png"))


@pytest.mark.parametrize(("folder", "message"), [(".", "nothing to draw"), ("absent", "absent: No such file")])
def test_a_folder_with_no_speeds_is_named(tmp_path, capsys, folder, message):
    shutil.copy(RESULTS / "step.json", tmp_path)
    assert main(["bench", "charts", str(tmp_path / folder)]) == 1
    assert message in capsys.readouterr().err
