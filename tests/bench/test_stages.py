"""`bench mods` compares the portable backend's one stage with two."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.bench.fakes import FakeMeter, replace_attention
from warpwave.bench import meter
from warpwave.bench.mods import cases, check, sections
from warpwave.bench.results import Report, Result, read_report
from warpwave.cli.bench import MODS_SECTIONS
from warpwave.cli.main import main
from warpwave.runtime import queues, versions
from warpwave.runtime.launch import Launch
from warpwave.runtime.target import Target

pytest.importorskip("triton")

CASE = cases.Case("no mod", 1, 1, 32, 1, 16)


class Card:
    """A queue that runs nothing, and a meter by which a launch with n stages takes 1 / n seconds."""

    target, device = Target("amd", "gfx942", "MI300X", triton=(3, 6)), torch.device("cpu")

    def __init__(self):
        self.launched = []

    def stream(self):
        return 0

    def bind(self, launch):
        return lambda stream, *buffers: self.launched.append(launch)

    def device_seconds(self, work):
        self.launched.clear()
        work()
        return [sum(1 / launch.options["num_stages"] for launch in self.launched)]


@pytest.fixture
def card(monkeypatch):
    def compiled(launch, buffers, target):
        name = launch.kernel.fn.__name__
        stages = 1 if name in card.cramped else launch.options["num_stages"]
        return SimpleNamespace(name=name, metadata=SimpleNamespace(num_stages=stages))

    card = Card()
    card.cramped = []
    monkeypatch.setattr(Launch, "compile", compiled)
    monkeypatch.setattr(check, "admit", lambda runner, case, inputs, want: (runner.bind(case, inputs), Result(True)))
    monkeypatch.setattr(meter, "Meter", lambda: card)
    monkeypatch.setitem(cases.SECTIONS, "stages", [CASE])
    with queues.standing_in(card.device, card):
        yield card


def test_each_side_is_timed_with_its_own_stages_and_the_ratio_is_printed(card, tmp_path, capsys):
    assert main(["bench", "mods", "--only", "stages", "--output", str(tmp_path)]) == 0
    means = read_report(tmp_path / "mods.json").means()
    assert [(m["measure"], m["backend"], m["peer"], m["ratio"]) for m in means] == [
        (measure, "2 stages", "1 stage", pytest.approx(2)) for measure in ("forward", "backward")
    ]
    printed = capsys.readouterr().out
    assert "vs 1 stage" in printed
    assert printed.count(" 2.00 |") == 2


def test_a_pass_with_no_room_for_two_stages_gives_no_ratio(card):
    card.cramped.append("portable_dq")
    forward, backward = sections.rows(card, "stages", [CASE], [])
    assert forward.results["2 stages"].status == "ok"
    assert backward.results["2 stages"] == Result(True, "skipped", reason="portable_dq has no room for 2 stages")


@pytest.mark.parametrize(
    ("hip", "backends", "runs"), [("7.2", "portable", True), (None, "portable", False), ("7.2", "reference", False)]
)
def test_it_runs_unasked_only_on_rocm(card, monkeypatch, tmp_path, hip, backends, runs):
    monkeypatch.setattr(torch.version, "hip", hip)
    for name in MODS_SECTIONS[:-1]:
        monkeypatch.setitem(cases.SECTIONS, name, [])
    main(["bench", "mods", "--backends", backends, "--output", str(tmp_path)])
    report = read_report(tmp_path / "mods.json")
    assert bool(report.rows) == ("deterministic stages" in report.command) == runs
    assert "--only flex documents" in report.command


@pytest.mark.skipif(not versions.interpreting(), reason="needs Triton's interpreter")
def test_a_wrong_result_on_either_side_is_our_fault(monkeypatch):
    replace_attention(monkeypatch, lambda out: out * 2)
    faults = Report("mods", "", "", {}, [*sections.rows(FakeMeter(), "stages", [CASE], [])]).faults()
    assert [(fault.split(",")[0], "wrong" in fault) for fault in faults] == [("2 stages", True), ("1 stage", True)]


@pytest.mark.parametrize("name", ["mods", "mods-options"])
def test_reports_from_before_this_section_still_open(name):
    report = read_report(Path(__file__).with_name("data") / f"{name}-v1.json")
    assert report.means()


@pytest.mark.gpu
def test_on_the_gpu(monkeypatch, tmp_path):
    monkeypatch.setitem(cases.SECTIONS, "stages", [cases.Case("ALiBi", 4, 16, 2048, 2, 64)])
    assert main(["bench", "mods", "--only", "stages", "--jobs", "0", "--output", str(tmp_path)]) == 0
    forward, backward = read_report(tmp_path / "mods.json").rows
    assert [result.value > 0 for result in forward.results.values()] == [True, True]
    assert backward.results["1 stage"].value > 0
