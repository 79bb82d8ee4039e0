import itertools
import shlex
from types import SimpleNamespace

import pytest
import torch

from tests.llm.generation.checkpoints import FAMILIES, save
from warpwave.bench import table
from warpwave.bench.generate import fresh, int4pack, memory, models, sections, serving, sizes, subject, targets
from warpwave.bench.generate.subject import Subject, Work
from warpwave.bench.meter import take_turns
from warpwave.bench.results import Report, Result, Row, read_report
from warpwave.cli.main import main
from warpwave.llm.network import Block
from warpwave.llm.sampling import Sampler

CPU = torch.device("cpu")
SMALL = "--length 70 --tokens 4 --batch 4"
VOCAB, HIDDEN, MLP, LAYERS = 512, 128, 256, 2
LAYER_WEIGHTS = HIDDEN * (3 * HIDDEN + 3 * MLP)  # k and v are half as wide as q and o.
LAYER_BYTES = LAYER_WEIGHTS // 2 + LAYER_WEIGHTS // 32 + 2 * HIDDEN * 4


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setitem(models._SHAPES, "8b", ((VOCAB, HIDDEN, MLP, LAYERS, 2), {"num_key_value_heads": 1}))
    monkeypatch.setitem(models._SHAPES, "65b", ((VOCAB, HIDDEN, MLP, 4, 2), {}))
    monkeypatch.setattr(sections, "COPY_BYTES", {"cpu": 1 << 16, "cuda": 1 << 20})
    monkeypatch.setattr(sections, "take_turns", lambda turns, rounds: take_turns(turns, 1))


@pytest.fixture
def quick(monkeypatch):
    """Without Inductor, and without new processes."""

    def starts(work):
        yield from ((cache, fresh.measure(fresh.job_of(work))) for cache in fresh.CACHES)

    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(fresh, "starts", starts)


def run(folder, options):
    status = main(["bench", "generate", *shlex.split(options), "--output", str(folder / "out")])
    return status, read_report(folder / "out" / "generate.json")


def results_of(report):
    return {(row.section, row.measure, name): x for row in report.rows for name, x in row.results.items()}


def not_ok(report):
    return {key: f"{x.status}: {x.reason}" for key, x in results_of(report).items() if x.status != "ok"}


def work_of(length=70, batch=4, **keywords):
    return Work.of(Subject("8b", models.settings_of("8b"), keywords), length, 4, batch)


def test_every_section_runs_on_a_cpu(tmp_path, quick):
    status, report = run(tmp_path, f"{SMALL} --device cpu")
    assert (status, report.failures) == (0, {})
    order = [section for section, _ in itertools.groupby(row.section for row in report.rows)]
    assert order == ["check", "memory", "copy", "decode", "prompt", "first-token"]
    assert not_ok(report).keys() == {("memory", "peak scratch", "warpwave"), ("memory", "stages", "warpwave")}
    found = results_of(report)
    assert found["decode", "greedy, in turns", "int4pack"].error < 1e-4
    assert found["prompt", "speed", "transformers"].error < 1e-4
    assert found["memory", "weights", "warpwave"].value * 2**30 == LAYERS * LAYER_BYTES + (2 * VOCAB + 1) * HIDDEN * 4
    assert found["memory", "cache", "warpwave"].value * 2**30 == LAYERS * 2 * 3 * 64 * 64 * 4
    read = LAYERS * LAYER_BYTES + (VOCAB + 1) * HIDDEN * 4 + 4 * LAYERS * 72 * 2 * 64 * 4
    copy = found["copy", "bytes moved", "fastest"].value * 1e9
    assert found["decode", "4 x greedy", "limit"].value == pytest.approx(4 * copy / read)


@pytest.mark.slow
def test_the_peer_compiles_and_the_first_tokens_come_from_new_processes(tmp_path, device, monkeypatch):
    (tmp_path / "torch.py").write_text("raise SystemExit('code in the current folder was run')")
    monkeypatch.chdir(tmp_path)
    status, report = run(tmp_path, f"{SMALL} --device {device} --only decode prompt first-token")
    assert (status, report.failures, not_ok(report)) == (0, {}, {})
    times = {row.measure: row.results["warpwave"].value for row in report.rows if row.section == "first-token"}
    assert all(0 < times[f"{cache}, token 1"] < times[f"{cache}, token 3"] for cache in ("cold", "warm"))


def test_a_process_that_dies_is_reported(monkeypatch):
    monkeypatch.setattr(fresh, "_CHILD", "raise SystemExit('no room')")
    with pytest.raises(RuntimeError, match="cold cache ended with status 1: no room"):
        list(fresh.starts(work_of()))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_is_checked_and_has_its_twin_in_transformers(tmp_path, family):
    tied = family == "qwen2"
    folder = save(tmp_path / family, family, None if tied else "gptq", tokenizer=False, tie_word_embeddings=tied).folder
    status, report = run(tmp_path, f"{folder} --length 9 --tokens 4 --batch 1 --device cpu --only prompt")
    assert (status, not_ok(report)) == (0, {})
    assert results_of(report)["prompt", "speed", "transformers"].error < 1e-4


def test_a_split_model_runs_and_its_command_repeats_it(tmp_path, quick):
    flags = "--gpu-split cpu=0.00175,cpu=1 --backend reference --no-graphs --no-fusions --rope-scaling linear:2"
    status, report = run(tmp_path, f"--length 9 --tokens 4 --batch 1 --only decode {flags}")
    assert (status, report.rows[0].case["devices"]) == (0, ["cpu", "cpu"])
    assert [name for _, _, name in not_ok(report)] == ["int4pack"]
    again = run(tmp_path, report.command.removeprefix("warpwave bench generate"))[1]
    assert (again.command, again.rows[0].case) == (report.command, report.rows[0].case)
    assert all(word in report.command for word in ("--no-graphs", "--no-fusions", '"factor": 2.0'))


@pytest.mark.parametrize(("factor", "words"), [(3, "is off by"), (torch.nan, "not finite")])
def test_a_fault_in_the_last_row_of_the_batch_leaves_nothing_timed(tmp_path, monkeypatch, capsys, factor, words):
    forward = Block.forward

    def spoilt(block, *arguments):
        x, residual = forward(block, *arguments)
        x[3:] *= factor
        return x, residual

    monkeypatch.setattr(Block, "forward", spoilt)
    status, report = run(tmp_path, f"{SMALL} --device cpu")
    assert (status, {row.section for row in report.rows}) == (1, {"check"})
    assert list(not_ok(report)) == [("check", "4 x greedy", "warpwave")]
    error = capsys.readouterr().err
    assert words in error
    assert "Nothing is timed" in error


def test_a_greedy_token_must_be_the_best(tmp_path, monkeypatch):
    monkeypatch.setattr(Sampler, "__call__", lambda sampler, logits: tuple(logits.min(-1, keepdim=True))[::-1])
    status, report = run(tmp_path, "--length 9 --tokens 4 --batch 1 --device cpu")
    assert status == 1
    assert "highest logit" in not_ok(report)["check", "1 x greedy", "warpwave"]


def test_a_wrong_peer_and_a_broken_section_cost_only_their_own_figures(tmp_path, quick, monkeypatch):
    monkeypatch.setattr(int4pack, "_turned", lambda x, cos, sin: x)
    monkeypatch.setattr(memory, "own_rows", lambda work: 1 / 0)
    monkeypatch.setattr(fresh, "measure", lambda job: fresh.Start(1, [1, 2, 3], 0))
    status, report = run(tmp_path, "--length 9 --tokens 4 --batch 1 --device cpu --peers int4pack")
    assert (status, list(report.failures)) == (1, ["memory"])
    found = results_of(report)
    assert found["decode", "greedy, in turns", "int4pack"].status == "wrong"
    assert found["decode", "greedy, in turns", "warpwave"].value > 0
    assert found["first-token", "cold, token 1", "warpwave"].status == "wrong"


def test_speeds_count_every_sequence_and_leave_out_the_prompts(tmp_path, monkeypatch):
    now, forward = [0], Block.forward

    def timed(block, x, *arguments):
        now[0] += x.shape[1] / LAYERS / 100  # 10 ms for each position, however many rows there are
        return forward(block, x, *arguments)

    monkeypatch.setattr(Block, "forward", timed)
    monkeypatch.setattr(serving, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    _, report = run(tmp_path, "--length 9 --tokens 4 --batch 4 --device cpu --only decode prompt --peers")
    speeds = [row.results["warpwave"].value for row in report.rows if row.unit == "tokens/s"]
    assert speeds == pytest.approx([100, 400, 100, 100, 100])


def test_a_batch_with_no_room_is_skipped(tmp_path):
    status, report = run(tmp_path, f"{SMALL} --device cpu --cache-tokens 256 --only decode --peers")
    assert status == 0
    assert "512 tokens" in not_ok(report)["check", "4 x greedy", "warpwave"]
    assert [row.measure for row in report.rows if row.section == "decode"] == ["1 x greedy", "1 x top-p", "1 x top-k"]
    assert "not enough memory" in work_of(batch=64, gpu_split="cpu=0.005").no_batch


def test_the_usual_work_shrinks_to_fit_the_backend_and_the_context():
    for keywords, want in (({}, subject.SLOW_WORK), ({"context": 100}, (92, 8))):
        work = Work.of(Subject("8b", models.settings_of("8b"), {"backend": "reference", **keywords}), None, None, 1)
        assert (work.length, work.tokens) == want


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("./absent", "model not found"),
        (".", "no config.json"),
        ("--length 8190", "past the context of 8192"),
        ("--batch 65", "at most 64"),
        ("--gpu-split cpu=0.0001", "not enough memory"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, monkeypatch, capsys, options, words):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", "generate", *options.split()]) == 1
    assert words in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_each_stage_of_the_large_model_counts_all_the_scratch(monkeypatch):
    monkeypatch.setattr(memory, "_two_gpus", lambda work: [CPU, CPU])
    monkeypatch.setattr(memory, "BUDGET_GIB", 0.00245)
    monkeypatch.setattr(memory, "LENGTH", 64)
    monkeypatch.setattr(sizes.Gauge, "peaks", lambda gauge: {CPU: 2**24})
    rows = list(memory.large_rows(work_of(device="cpu")))
    held = [row.case["weight_bytes"] + row.case["cache_bytes"] for row in rows]
    assert [row.results["warpwave"].value * 2**30 for row in rows] == [2**24 - held[1], 2**24 - held[0]]
    assert "on one card" in rows[0].label
    monkeypatch.setattr(memory, "BUDGET_GIB", 2**20)
    (row,) = memory.large_rows(work_of(device="cpu"))
    assert "is free" in row.results["warpwave"].reason


@pytest.mark.gpu
def test_scratch_is_what_the_allocator_reserves_beyond_weights_and_cache(monkeypatch):
    serve, scratch = memory.serve, []
    for size in (0, 2**30):
        monkeypatch.setattr(memory, "serve", lambda *x, n=size: (torch.empty(n // 4, device="cuda"), serve(*x)))
        scratch.append(list(memory.own_rows(work_of(device="cuda")))[-1].results["warpwave"].value)
    assert scratch[0] > 0
    assert scratch[1] - scratch[0] == pytest.approx(1, abs=0.2)


def test_the_report_ends_with_the_targets_for_the_8b_shape():
    case = {"model": "8b", "random": True, "length": 2048}

    def row(section, measure, ours, case=case, **peers):
        results = {"warpwave": Result(True, value=ours)} | {name: Result(False, value=x) for name, x in peers.items()}
        return Row(section, "8b", case, measure, "tokens/s", results)

    stage = {"budget_gib": 24, "devices": ["cuda:0", "cuda:0"]}
    rows = [
        row("decode", "1 x greedy", 400.0, limit=640.0),
        row("decode", "16 x greedy", 3000.0, limit=5000.0),
        row("decode", "greedy, in turns", 390.0, int4pack=300.0),
        row("prompt", "speed", 40000.0),
        row("memory", "peak scratch", 0.75),
        *(row("memory", "stage", size, stage) for size in (23.5, 16.0)),
        row("first-token", "warm, token 1", 1.5),
        row("first-token", "cold, token 1", 31.0),
    ]
    assert [" ".join(cells[1:4]) for cells in targets.verdicts(rows)] == [
        "met 0.620 0.625",
        "met 1.250 1.300",
        "missed 8.000 7.500",
        "incomplete 1.100 -",
        "missed 0.700 0.750",
        "met 24.000 23.500",
        "met 2.000 1.500",
        "missed 30.000 31.000",
    ]
    assert "(on one card)" in table.summary(Report("generate", "", "", {}, rows))
    assert not list(targets.verdicts([row("decode", "1 x greedy", 400.0, case | {"random": False})]))
