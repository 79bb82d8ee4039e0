import sys
from functools import partial

import pytest
import torch

from tests.bench.fakes import FakeMeter
from warpwave.bench import meter, race, table
from warpwave.bench.matmul import cases, memory, runners, sections, targets, warm
from warpwave.bench.matmul.cases import Matrix, Shape, run_error
from warpwave.bench.results import Result, Row, read_report
from warpwave.cli.main import main
from warpwave.quant.linear import QuantLinear

CPU = torch.device("cpu")
SHAPE = Shape("tiny", "o", 256, 384)


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setitem(cases.MODELS, "8b", (128, 64, 128))
    monkeypatch.setitem(cases.MODELS, "70b", (256, 64, 128))
    monkeypatch.setattr(race, "ROTATION_BYTES", 1)
    monkeypatch.setattr(race, "LEAST_CALLS", 2)
    monkeypatch.setattr(sections, "MatmulBench", partial(sections.MatmulBench, copy_bytes=1 << 20))


@pytest.fixture
def on_cpu(small, monkeypatch):
    monkeypatch.setenv("WARPWAVE_BACKEND", "reference")
    monkeypatch.setattr(meter, "Meter", FakeMeter)
    monkeypatch.setitem(sys.modules, "gemlite", None)


def run(folder, options):
    status = main(["bench", "matmul", *options.split(), "--output", str(folder)])
    return status, read_report(folder / "matmul.json")


def change_our_results(monkeypatch, change):
    real = QuantLinear.forward
    monkeypatch.setattr(QuantLinear, "forward", lambda layer, x: change(layer, real(layer, x)))


def test_the_shapes_are_those_of_llama_3():
    sizes = [shape[2:] for shape in cases.shapes_of(["8b", "70b"])]
    assert sizes[:4] == [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
    assert sizes[4:] == [(10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)]


def test_every_section_reports_and_a_peer_that_cannot_run_gives_its_reason(on_cpu, tmp_path, capsys):
    status, report = run(tmp_path, "--rows 16 1 --models 70b --backends")
    assert status == 0
    options = "--only copy speed memory --rows 16 1 --models 70b --backends --peers int4pack gemlite bf16"
    assert report.command == f"warpwave bench matmul {options}"
    assert [row.section for row in report.rows] == ["copy", *["speed"] * 8, *["memory"] * 12]
    assert report.rows[0].results["fastest"].value == pytest.approx(2 * 2**20 / 1e3)
    for row in report.rows[1:9]:
        assert row.values(ours=True) | row.values(ours=False) == {"warpwave": 1, "act-order": 1, "bf16": 1}
        assert row.case["backend"] == "reference"
        assert "gemlite" in row.results["gemlite"].reason
    held = {"warpwave": 1, "act-order": 1 + 4 * 256 / (384 * 136), "reference": 1}
    assert report.rows[9].values(ours=True) == pytest.approx(held)
    assert table.summary(report) in capsys.readouterr().out
    assert "## Targets" in table.summary(report)
    assert (tmp_path / "matmul.md").read_text() == table.render(report)


def test_quick_leaves_out_only_what_is_not_asked_for_and_its_command_repeats_it(on_cpu, tmp_path):
    _, report = run(tmp_path, "--quick --rows 1 --backends reference --peers gemlite gemlite")
    assert report.command.endswith("--only copy speed --rows 1 --models 8b --backends reference --peers gemlite")
    assert run(tmp_path, report.command.removeprefix("warpwave bench matmul")) == (0, report)


@pytest.mark.parametrize("section", ["speed", "memory"])
def test_one_wrong_element_of_ours_fails_the_command(on_cpu, monkeypatch, tmp_path, section):
    def spoil(layer, out):
        out[-1, -1] += layer.order is not None
        return out

    change_our_results(monkeypatch, spoil)
    status, report = run(tmp_path, f"--only {section} --rows 64 --models 70b --backends --peers")
    assert status == 1
    assert [report.rows[0].results[name].status for name in ("warpwave", "act-order")] == ["ok", "wrong"]


def test_a_result_that_goes_wrong_during_the_timing_has_no_time(on_cpu, monkeypatch, tmp_path):
    timed = []
    monkeypatch.setattr(FakeMeter, "replay_seconds", lambda *_: timed.append(True) or [1])
    change_our_results(monkeypatch, lambda layer, out: out * (1 + bool(timed)))
    status, report = run(tmp_path, "--quick --only speed --rows 1 --backends --peers")
    result = report.rows[0].results["warpwave"]
    assert (status, result.status, result.value) == (1, "wrong", None)
    assert "after the timed replays" in result.reason


def test_a_peer_is_judged_by_its_own_tolerance_and_never_fails_the_command(on_cpu, monkeypatch, tmp_path):
    for name, factor in (("int4pack", 1.1), ("gemlite", 1.1), ("bf16", None)):
        load = lambda matrix, factor=factor: lambda x: matrix.product(x) * factor  # noqa: E731
        monkeypatch.setitem(runners.PEERS, name, runners.PEERS[name]._replace(load=load))
    status, report = run(tmp_path, "--only speed --rows 1 --models 8b --backends")
    results = report.rows[0].results
    assert (status, [results[name].status for name in runners.PEERS]) == (0, ["wrong", "ok", "skipped"])
    assert results["gemlite"].error == pytest.approx(0.1)


@pytest.mark.parametrize(("rows", "ours", "dense", "slow"), [(1, 10, 8, 10), (512, 5, 2, 1)])
def test_a_graph_goes_round_copies_that_share_no_memory(monkeypatch, rows, ours, dense, slow):
    seen = []
    monkeypatch.setenv("WARPWAVE_BACKEND", "reference")
    monkeypatch.setattr(race, "ROTATION_BYTES", 5 * SHAPE.bytes)
    monkeypatch.setattr(FakeMeter, "replay_seconds", lambda self, replay, count: [count / 1e6])
    monkeypatch.setattr(runners, "linear", lambda x, weight: seen.append(weight) or x.float() @ weight.float().T)
    monkeypatch.setitem(runners.PEERS, "int4pack", runners.PEERS["int4pack"]._replace(load=runners._layer))
    change_our_results(monkeypatch, lambda layer, out: seen.extend(layer.buffers()) or out)
    (row,) = sections.MatmulBench(FakeMeter(), [SHAPE], [rows], [], ["int4pack", "bf16"]).speed()
    assert [result.value for result in row.results.values()] == pytest.approx([ours, ours, slow, dense])
    assert len({tensor.data_ptr() for tensor in seen}) == 5 * 2 + 5 * 3 + min(slow, 5) * 2 + 2


def test_the_right_answers_are_those_of_the_definition(monkeypatch):
    monkeypatch.setattr(cases, "OUTPUTS_AT_ONCE", 100)
    matrix, group = Matrix(SHAPE, CPU), torch.arange(384) // 128
    weights = (matrix.codes.float() - matrix.zeros[:, group].float()) * matrix.scales[:, group].float()
    x, grad, out, dx = memory.trial(matrix, 3)
    torch.testing.assert_close((out, dx), (x.float() @ weights.T, grad.float() @ weights))
    assert run_error(out.index_fill(1, torch.tensor(7), torch.nan), out) == torch.inf


def test_int4pack_is_given_the_matrix_in_the_form_that_its_cpu_twin_takes(monkeypatch):
    def convert(pairs, tiles):
        codes = torch.stack([pairs >> 4, pairs & 15], -1).flatten(1)
        return torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.int(), tiles)

    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", convert)
    monkeypatch.setattr(torch, "_weight_int4pack_mm", torch.ops.aten._weight_int4pack_mm_for_cpu)
    matrix = Matrix(SHAPE, CPU)
    x, (first, second) = matrix.normal(3, 384), runners.copies(runners.PEERS["int4pack"].load(matrix), 2)
    assert run_error(second(x), matrix.product(x)) < 0.01
    assert len({tensor.data_ptr() for tensor in (*first.args, *second.args)}) == 4


def test_scratch_is_the_most_over_the_rows_and_leaves_out_the_result_and_the_first_call(monkeypatch):
    peaks = iter([10**9, 10**9, 9000, 2000, 10**9, 10**9, 3000, 8000])
    monkeypatch.setattr(FakeMeter, "memory_bytes", lambda self, work: work() or (500, 500 + next(peaks)))
    matrix = Matrix(SHAPE, CPU)
    trials = [memory.trial(matrix, rows) for rows in (1, 2)]
    shares = memory.measure(FakeMeter(), matrix, runners.ours(["reference"])["reference"], trials)
    dense = 2 * 256 * 384
    assert [result.value for result in shares.values()] == [1, (9000 - 512) / dense, (8000 - 1536) / dense]


def test_rates_and_targets_follow_from_the_times():
    def row(section, shape, measure, ours, theirs, **case):
        results = {name: Result(True, value=value) for name, value in ours.items()}
        results |= {name: Result(False, value=value) for name, value in theirs.items()}
        return Row(section, shape.label, shape.facts() | case, measure, "", results)

    shapes = list(cases.shapes_of(cases.MODELS))
    rows = [row("copy", shapes[0], "", {}, {"fastest": 2500})]
    for shape in shapes:
        us = shape.bytes / 2e6
        ours, theirs = {"warpwave": us, "act-order": 1.04 * us}, {"int4pack": 2 * us, "gemlite": 1.2 * us, "bf16": us}
        rows.append(row("speed", shape, "1 row", ours, theirs, rows=1, backend="hopper"))
        rows.append(row("memory", shape, "held", {"warpwave": 1, "act-order": 1.01}, {}))
        rows.append(row("memory", shape, "forward", {"warpwave": 0, "reference": 0.5 + (shape == shapes[2])}, {}))
    rows.append(row("speed", shape, "16 rows", ours, {"bf16": 3 * us}, rows=16, backend="hopper"))
    assert next(targets.rates(rows)) == ["8b qkv", "hopper", "1", "2000", "80%", "7.5", "1.20", "1.00", "0.96"]
    assert [" | ".join(cells) for cells in targets.verdicts(rows)] == [
        "1 row, over the fastest 4-bit peer (int4pack, gemlite) | missed | 1.250 | 1.200 | 8 of 8",
        "1 row, share of a copy, over 50 MB | missed | 0.850 | 0.800 | 3 of 3",
        "1 row, with act-order over without | met | 0.952 | 0.962 | 8 of 8",
        "16 rows, over the fastest 4-bit peer (none) | incomplete | 1.100 | - | 0 of 8",
        "16 rows, over bf16 | incomplete | 2.500 | 3.000 | 1 of 8",
        "16 rows, with act-order over without | incomplete | 0.952 | 0.962 | 1 of 8",
        "held over codes and 4 bytes a group, most | met | 1.000 | 1.000 | 8 of 8",
        "forward scratch over a 16-bit layer, warpwave, most | met | 1.000 | 0.000 | 8 of 8",
        "forward scratch over a 16-bit layer, reference, most | missed | 1.000 | 1.500 | 8 of 8",
    ]


def note_the_call(path, x):
    with path.open("a") as notes:
        print(*x.shape, file=notes)
    return x


def load_a_noting_peer(path, matrix):
    return partial(note_the_call, path)


@pytest.mark.slow
def test_other_processes_call_a_peer_on_every_case_and_one_that_fails_costs_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("WARPWAVE_BACKEND", "reference")
    monkeypatch.setitem(runners.PEERS, "noting", runners.Runner(False, partial(load_a_noting_peer, tmp_path / "calls")))
    monkeypatch.setitem(runners.PEERS, "failing", runners.Runner(False, len))
    warm.warm(sections.MatmulBench(FakeMeter(), [SHAPE], [1, 16], [], ["failing", "noting"]), 1)
    assert (tmp_path / "calls").read_text().splitlines() == ["16 384", "1 384"]


@pytest.mark.gpu
def test_matmul_on_the_gpu(small, tmp_path):
    status, report = run(tmp_path, "--quick --only copy speed memory --rows 1 16 512")
    assert (status, len(report.rows)) == (0, 25)
    for row in report.rows[1:13]:
        assert all(row.results[name].value > 0 for name in ("warpwave", "act-order", "portable", "bf16"))
        assert row.results["int4pack"].status != "wrong"
