import math
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

import warpwave as ww
from tests.bench.fakes import FakeMeter, flex_on_the_cpu, replace_attention
from warpwave.bench import check as plain_check
from warpwave.bench.mods import cases, check, flex, runners, sections, warm
from warpwave.bench.mods.cases import SECTIONS, Case
from warpwave.bench.record import record
from warpwave.bench.results import Report, Result, Row, read_report
from warpwave.bench.runners import Call, Runner
from warpwave.cli.bench import MODS_SECTIONS

CPU = torch.device("cpu")
VARIANTS = {case.variant: section for section in reversed(SECTIONS) for case in SECTIONS[section]}


def small(variant, kv_heads=2, length=128):
    return Case(variant, 2, 2, length, kv_heads, 16)


def measure(section, *cases, meter=None):
    return list(sections.rows(meter or FakeMeter(), section, cases, ["reference"]))


@pytest.fixture
def no_flex(monkeypatch):
    def bind(case, inputs):
        raise NotImplementedError("left out")

    monkeypatch.setattr(runners, "FLEX", Runner("flex", False, bind))


@pytest.fixture(autouse=True)
def short_documents(monkeypatch):
    monkeypatch.setattr(cases, "draw_lengths", lambda draw, tokens: (50, 70))


def test_the_command_offers_every_section():
    assert tuple(SECTIONS) == MODS_SECTIONS


@pytest.mark.parametrize("variant", ["causal", "no mod"])
def test_the_answer_across_row_blocks_is_that_of_plain_attention(monkeypatch, variant):
    monkeypatch.setattr(cases, "PAIRS_AT_ONCE", 5000)
    case = Case(variant, 3, 6, 100, 3, 16)
    inputs = case.inputs(CPU)
    leaves = [x.float().transpose(1, 2).requires_grad_() for x in inputs[:3]]
    out = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=variant == "causal", enable_gqa=True)
    results = [x.transpose(1, 2) for x in (out, *torch.autograd.grad(out, leaves, inputs.grad_out.transpose(1, 2)))]
    groups = [torch.cat([x[0].chunk(3, 1)[0], x[2].chunk(3, 1)[2]]) for x in results]
    torch.testing.assert_close(check.expected(case, inputs), groups)


@pytest.mark.parametrize(
    ("variant", "pairs"),
    [
        ("no mod", 128 * 128),
        ("causal", 128 * 129 // 2),
        ("window", 128 * 33 - 32 * 33 // 2),
        ("prefix-LM", 128 * 129 // 2 + 32 * 31 // 2),
        ("uniform", sum(n * (n + 1) // 2 for n in (50, 70, 8))),
    ],
)
def test_only_visible_scores_count_as_work(variant, pairs):
    assert small(variant).flops(CPU) == 4 * 2 * 2 * 16 * pairs


@pytest.mark.parametrize("variant", sorted(VARIANTS.keys() - {"dropout", "log-uniform"}))
def test_we_and_flex_pass_the_check_of_every_variant(monkeypatch, variant):
    flex_on_the_cpu(monkeypatch)
    for row in measure("flex", small(variant, kv_heads=1)):
        assert {name: result.reason for name, result in row.results.items()} == {"reference": None, "flex": None}
        assert all(0 < result.error < plain_check.TOLERANCE / 2 for result in row.results.values())


@pytest.mark.parametrize(("variant", "option"), [("softcap", "score_mod"), ("ALiBi", "score_mod"), ("uniform", "mask")])
def test_a_mod_that_is_ignored_is_never_timed(no_flex, monkeypatch, variant, option):
    monkeypatch.setattr(ww, "attention", lambda *x, real=ww.attention, **given: real(*x, **given | {option: None}))
    meter = FakeMeter()
    assert {row.results["reference"].status for row in measure("flex", small(variant), meter=meter)} == {"wrong"}
    assert not meter.timed


def test_outside_the_sample_a_result_must_still_be_finite(no_flex, monkeypatch):
    spoil = torch.zeros(2, 1, 2, 1)
    spoil[1, 0, 0] = math.nan
    replace_attention(monkeypatch, lambda out: out + spoil.to(out))
    assert measure("flex", small("causal"))[0].results["reference"].reason == "out is not finite"


def test_flex_is_never_dropped_to_eager(monkeypatch):
    flex_on_the_cpu(monkeypatch)
    for limit, length, status in ((2, 32, "ok"), (2, 48, "ok"), (2, 64, "skipped")):
        monkeypatch.setattr(flex, "RECOMPILE_LIMIT", limit)
        with torch._dynamo.config.patch(recompile_limit=1):
            assert measure("flex", small("no mod", length=length))[0].results["flex"].status == status


def test_what_inductor_sets_for_triton_does_not_reach_our_kernels(monkeypatch):
    monkeypatch.delenv("TRITON_PTXAS_PATH", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", "the user's")
    with flex._settings():
        os.environ["TRITON_PTXAS_PATH"] = "another"
    assert (os.environ.get("TRITON_PTXAS_PATH"), os.environ["TRITON_CACHE_DIR"]) == (None, "the user's")


@pytest.mark.parametrize(("section", "variant"), [("alibi", "ALiBi"), ("window", "window"), ("dropout", "dropout")])
def test_built_in_options_and_sdpa_pass_the_same_check(no_flex, monkeypatch, section, variant):
    monkeypatch.setattr(runners, "sdpa_kernel", lambda kernel, real=runners.sdpa_kernel: real(type(kernel).MATH))
    rows = measure(section, small(variant))
    assert [row.measure for row in rows] == ["forward", "backward", "forward+backward"]
    assert [rows[0].results[name].reason for name in ("reference", "efficient", "fastest")] == [None] * 3


def test_the_windowed_flash_peer_fits_this_torch():
    case = small("window")
    inputs = case.inputs(CPU)
    (flash,) = (runner for runner in runners.runners_of("window", []) if runner.name == "flash")
    call = flash.bind(case, inputs._make(x.to("meta") for x in inputs))
    assert call.forward.keywords == {"window_size": (32, 0)}
    assert [check.sample(case, x).shape for x in call.forward_backward()] == [(256, 1, 16)] * 4


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda attend, options: attend(**options | {"dropout": 0.0}), "dropped 0.000"),
        (lambda attend, options: attend(**options) * 0.9, "is off by"),
        (lambda attend, options: attend(**options).detach() + (x := attend(**options)) - x.detach(), "is off by"),
    ],
    ids=["none dropped", "not rescaled", "another mask in the backward"],
)
def test_wrong_dropout_is_refused(no_flex, monkeypatch, fault, reason):
    monkeypatch.setattr(ww, "attention", lambda *x, real=ww.attention, **options: fault(partial(real, *x), options))
    result = measure("dropout", small("dropout"))[0].results["reference"]
    assert result.value is None
    assert reason in result.reason


def test_the_fastest_sum_is_that_of_one_peer(monkeypatch):
    ours = runners.runners_of("window", ["reference"])[0]
    names = [ours, ours._replace(name="a", ours=False), ours._replace(name="b", ours=False)]
    monkeypatch.setattr(sections, "runners_of", lambda section, backends: names)
    seconds = iter([{"reference": 1, "a": 2, "b": 4}, {"reference": 2, "a": 10, "b": 5}])
    monkeypatch.setattr(sections, "race", lambda *args, **options: next(seconds))
    rows, work = measure("window", small("window")), small("window").flops(CPU) / 1e12
    assert [row.results["fastest"].value / work for row in rows] == pytest.approx([1 / 2, 2.5 / 5, 3.5 / 9])
    means = Report("mods", "", "", {}, rows).means()
    assert [(mean["peer"], mean["ratio"]) for mean in means] == [("fastest", pytest.approx(x)) for x in (2, 2.5, 3)]


def test_the_deterministic_backward_meets_our_usual_one(monkeypatch):
    asked = set()
    spy = lambda *x, real=ww.attention, **given: asked.add(given.get("deterministic")) or real(*x, **given)  # noqa: E731
    monkeypatch.setattr(ww, "attention", spy)
    (row,) = measure("deterministic", small("causal"))
    assert (row.measure, [*row.values(ours=True)], row.rivals()) == ("backward", ["reference"], ["usual"])
    assert asked == {True, None}
    replace_attention(monkeypatch, lambda out: out * 2)
    faults = Report("mods", "", "", {}, measure("deterministic", small("causal"))).faults()
    assert [fault.partition(",")[0] for fault in faults] == ["reference", "usual"]


def test_a_runner_that_cannot_repeat_its_backward_fails_alone(monkeypatch):
    class Once(Call):
        def backward(self):
            return partial(torch.autograd.grad, self.forward(), self.leaves, self.grad_out)

    ours = runners.runners_of("flex", ["reference"])[0]
    monkeypatch.setattr(runners, "FLEX", Runner("flex", False, lambda *given: Once(**vars(ours.bind(*given)))))
    results = measure("flex", small("causal"))[0].results
    assert (results["reference"].status, results["flex"].status) == ("ok", "skipped")


def test_a_case_that_fails_is_shown_and_the_next_is_measured(no_flex):
    rows = measure("flex", replace(small("causal"), batch=-1), small("causal"))
    assert [row.results["reference"].status for row in rows] == ["failed", "failed", "ok", "ok"]


def ratio_row(dim, hopper, portable):
    results = {
        "hopper": Result(True, value=hopper, default=True) if hopper else Result(True, "skipped", reason="declined"),
        "portable": Result(True, value=portable, default=not hopper),
        "flex": Result(False, value=100.0),
    }
    return Row("flex", f"dim {dim}", {"dim": dim, "dtype": "bfloat16"}, "forward", "TFLOP/s", results)


def test_means_span_the_dims_and_follow_the_default_backend(tmp_path):
    rows = [ratio_row(64, 800.0, 200.0), ratio_row(128, None, 50.0)]
    assert record("mods", "the command", {"flex": lambda: rows}, CPU, tmp_path) == 0
    means = {m["backend"]: (m["ratio"], m["worst"], m["cases"]) for m in read_report(tmp_path / "mods.json").means()}
    assert means.keys() == {"hopper", "portable", "default"}
    assert (*means["portable"], *means["default"]) == pytest.approx((1, 0.5, 2, 2, 0.5, 2))
    table = " ".join((tmp_path / "mods.md").read_text().split())
    assert "| flex | all | forward | default | flex | higher | 2.000 | 0.500 | 2 |" in table


def test_the_chart_has_a_bar_for_every_ratio_won_or_lost():
    pytest.importorskip("matplotlib")
    from warpwave.bench import chart

    machine = dict.fromkeys(("gpu", "torch", "triton"))
    axes = chart.draw(Report("mods", "", "", machine, [ratio_row(64, 800.0, 200.0), ratio_row(128, None, 50.0)])).axes[
        0
    ]
    assert [bar.get_width() for bar in axes.patches] == [8, 2, 0.5]
    assert axes.get_xlim()[0] == 0


def test_flex_is_compiled_ahead_for_every_case_and_we_for_every_variant_and_dim():
    tasks = warm.tasks_of({"flex": SECTIONS["flex"]}, ["portable"], CPU)
    assert [task.case for task in tasks[:16]] == list(SECTIONS["flex"])
    ours = [(task.case.variant, task.case.dim) for task in tasks[16:]]
    assert sorted(ours) == sorted({(case.variant, case.dim) for case in SECTIONS["flex"]})


def leave_a_mark(folder, case, inputs):
    with open(Path(folder) / case.variant, "a") as marks:
        print(os.getpid(), file=marks)
    raise RuntimeError("which stops nothing")


@pytest.mark.slow
def test_workers_run_every_task_and_this_process_loads_only_the_peers(tmp_path):
    bind = partial(leave_a_mark, tmp_path)
    real = warm.tasks_of({"documents": [small("no mod")], "deterministic": [small("causal")]}, ["reference"], CPU)[1:]
    marking = [warm.Task(Runner("x", ours, bind), small(name), CPU) for name, ours in (("ours", True), ("peer", False))]
    warm.warm([*real, *marking], jobs=1)
    here = {
        name: [int(pid) == os.getpid() for pid in (tmp_path / name).read_text().split()] for name in ("ours", "peer")
    }
    assert here == {"ours": [False], "peer": [False, True]}
