import re
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

import warpwave as ww
from tests.bench.fakes import TINY_GRID, TINY_LLAMA, FakeMeter, flex_on_the_cpu, replace_attention
from warpwave.bench import meter, ring, runners
from warpwave.bench.attention import fresh, sections, targets, warm
from warpwave.bench.mods import cases
from warpwave.bench.results import read_report
from warpwave.cli.bench import TARGET_SECTIONS
from warpwave.cli.main import main

SMALL = ["bench", "attention", "--dims", "16", "--lengths", "64"]


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(meter, "Meter", FakeMeter)
    monkeypatch.setattr(targets, "FULL", replace(TINY_GRID, tokens=64, width=16))


@pytest.mark.parametrize("benchmark_name", ["attention", "mods", "decode", "matmul", "step", "finetune", "ring"])
def test_with_no_gpu_it_says_so_in_one_line(monkeypatch, capsys, tmp_path, benchmark_name):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench", benchmark_name, "--output", str(tmp_path / "out")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "need a GPU" in line
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("option", [["--dims", "0"], ["--lengths", "8"], ["--lengths", "1k"], ["--only", "all"]])
def test_a_bad_option_is_named(capsys, option):
    with pytest.raises(SystemExit):
        main(["bench", "attention", *option])
    assert f"argument {option[0]}" in capsys.readouterr().err


def test_an_unknown_backend_is_named(capsys):
    assert main(["bench", "attention", "--backends", "ampere"]) == 1
    assert "'ampere'" in capsys.readouterr().err


def test_the_recorded_command_repeats_the_run_and_names_no_folder(on_cpu, tmp_path):
    options = ["--only", "memory", "packed", "--dtype", "fp16", "--backends", "reference"]
    assert main([*SMALL, *options, "--output", str(tmp_path / "a")]) == 0
    report = read_report(tmp_path / "a/attention.json")
    assert {(row.section, row.case["dtype"]) for row in report.rows} == {("memory", "float16"), ("packed", "float16")}
    assert str(tmp_path) not in (tmp_path / "a/attention.json").read_text()
    assert main([*report.command.split()[1:], "--output", str(tmp_path / "b")]) == 0
    assert read_report(tmp_path / "b/attention.json").rows == report.rows


@pytest.mark.parametrize(
    ("options", "spelled_out"),
    [
        ("", "--only dense packed host memory compiles --dims 64 128 --lengths 1024 4096 16384"),
        ("--targets --only dense", "--only dense --dims 64 128 256 --lengths 512 1024 2048 4096 8192 16384 32768"),
        ("--targets --only edge --dims 64 128 --lengths 64", "--only edge --dims 64 128 --lengths 64"),
    ],
)
def test_targets_changes_only_what_is_not_asked_for(monkeypatch, tmp_path, options, spelled_out):
    warmed = []
    monkeypatch.setattr(meter, "Meter", FakeMeter)
    monkeypatch.setattr(sections.AttentionBench, "section", lambda bench, name: [])
    monkeypatch.setattr(warm, "run_ahead", lambda run, tasks, jobs: warmed.append((bool(tasks), jobs)))
    main(["bench", "attention", *options.split(), "--jobs", "3", "--output", str(tmp_path)])
    command = read_report(tmp_path / "attention.json").command
    assert command == f"warpwave bench attention {spelled_out} --dtype bf16 --backends hopper portable"
    assert warmed == [(True, 3)]


def test_one_run_with_targets_measures_every_case_of_every_target(on_cpu, monkeypatch, tmp_path):
    def on_reference(real):
        return lambda *qkv, **options: real(*qkv, **options | {"backend": "reference"})

    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setattr(ww, "attention", on_reference(ww.attention))
    monkeypatch.setattr(runners, "dense_peers", lambda: [runners.sdpa_peer()._replace(name=x) for x in targets.PEERS])
    monkeypatch.setattr(fresh, "in_new_processes", lambda calls, jobs: {call: fresh.measure(call) for call in calls})
    monkeypatch.setattr(targets, "FULL", replace(TINY_GRID, dims=(128,), lengths=(16,), tokens=16))
    monkeypatch.setattr(FakeMeter, "device_seconds", lambda self, work, calls=None: [1e-6])
    assert main(["bench", "attention", "--targets", "--output", str(tmp_path)]) == 0
    table = (tmp_path / "attention.md").read_text().split("## Targets for an H100")[1].strip().splitlines()[2:]
    lines = [[cell.strip() for cell in line.strip("|").split("|")] for line in table]
    assert {line[0] for line in lines} == set(TARGET_SECTIONS) - {"blas"}
    assert all(re.fullmatch(r"([1-9]\d*) of \1", line[-1]) for line in lines)
    assert {line[2] for line in lines} == {"met", "missed"}


def test_a_wrong_result_fails_the_command(on_cpu, monkeypatch, capsys, tmp_path):
    replace_attention(monkeypatch, lambda out: out.flip(1))
    assert main([*SMALL, "--only", "memory", "--backends", "reference", "--output", str(tmp_path)]) == 1
    assert "reference, memory, dim 16, length 64, causal: wrong" in capsys.readouterr().err


def test_measuring_none_of_our_backends_fails_the_command(on_cpu, capsys, tmp_path):
    assert main([*SMALL, "--only", "memory", "--backends", "hopper", "--output", str(tmp_path)]) == 1
    assert "none of the chosen backends" in capsys.readouterr().err


def test_an_unusable_folder_is_reported_before_anything_is_measured(on_cpu, capsys, tmp_path):
    (tmp_path / "file").touch()
    assert main([*SMALL, "--output", str(tmp_path / "file")]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)


def test_step_writes_its_report(on_cpu, monkeypatch, tmp_path):
    pytest.importorskip("peft")
    from warpwave.bench import step

    monkeypatch.setenv("WARPWAVE_BACKEND", "reference")
    monkeypatch.setattr(step, "step_rows", partial(step.step_rows, shape=TINY_LLAMA))
    assert main(["bench", "step", "--layers", "1", "--tokens", "64", "--output", str(tmp_path)]) == 0
    assert [row.unit for row in read_report(tmp_path / "step.json").rows] == ["nats", "tokens/s", "GiB"]


def test_ring_writes_its_measurements_and_then_its_model(on_cpu, monkeypatch, tmp_path):
    monkeypatch.setenv("WARPWAVE_BACKEND", "reference")
    monkeypatch.setattr(ring, "RingBench", partial(ring.RingBench, heads=(2, 1), dim=16))
    assert main(["bench", "ring", "--lengths", "64", "--ranks", "2", "--output", str(tmp_path)]) == 0
    report = read_report(tmp_path / "ring.json")
    assert report.command == "warpwave bench ring --lengths 64 --ranks 2"
    assert [row.unit for row in report.rows] == ["ms"] * 4 + ["x"] * 2


def test_a_length_that_a_ring_cannot_split_is_refused_before_anything_is_written(on_cpu, capsys, tmp_path):
    assert main(["bench", "ring", "--ranks", "2", "3", "--output", str(tmp_path / "out")]) == 1
    assert "3 ranks need a multiple of 6 tokens, not 16384" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_mods_writes_the_chosen_sections(on_cpu, monkeypatch, tmp_path):
    flex_on_the_cpu(monkeypatch)
    for section, variant in (("general", "prefix-LM"), ("deterministic", "causal")):
        monkeypatch.setitem(cases.SECTIONS, section, [cases.Case(variant, 1, 2, 64, 2, 16)])
    command = "bench mods --only deterministic general --backends reference"
    assert main([*command.split(), "--output", str(tmp_path)]) == 0
    report = read_report(tmp_path / "mods.json")
    assert report.command == f"warpwave {command}"
    assert [mean["peer"] for mean in report.means()] == ["usual", "flex", "flex"]


@pytest.mark.gpu
@pytest.mark.slow
def test_mods_on_the_gpu(monkeypatch, tmp_path):
    for section, variant in (("general", "softcap"), ("dropout", "dropout")):
        monkeypatch.setitem(cases.SECTIONS, section, [cases.Case(variant, 2, 2, 512, 2, 64)])
    assert main(["bench", "mods", "--only", "general", "dropout", "--jobs", "2", "--output", str(tmp_path)]) == 0
    for row in read_report(tmp_path / "mods.json").rows:
        assert all(row.results[name].value > 0 for name in ("portable", *row.rivals()))


@pytest.mark.gpu
def test_attention_on_the_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(targets, "FULL", replace(targets.FULL, tokens=512))
    monkeypatch.setattr(sections, "SWEEPS", {"first sweep": ((2, 200),), "second sweep": ((3, 333),)})
    assert main(["bench", "attention", "--dims", "128", "--lengths", "256", "--output", str(tmp_path)]) == 0
    report = read_report(tmp_path / "attention.json")
    assert report.machine["gpu"]
    assert {row.section for row in report.rows} == {"dense", "packed", "host", "memory", "compiles"}
    assert all(row.results["portable"].value > 0 for row in report.rows if row.section != "compiles")


@pytest.mark.gpu
@pytest.mark.slow
def test_the_targets_sections_on_the_gpu(monkeypatch, tmp_path):
    short = dict.fromkeys(("lengths", "paired_lengths", "edge_lengths", "large_lengths"), (256,))
    monkeypatch.setattr(targets, "FULL", replace(targets.FULL, dims=(64,), tokens=512, blas_sizes=(512,), **short))
    assert main(["bench", "attention", "--targets", "--backends", "portable", "--output", str(tmp_path)]) == 0
    rows = read_report(tmp_path / "attention.json").rows
    assert {row.section for row in rows} == set(TARGET_SECTIONS)
    assert all(row.results["portable"].value > 0 for row in rows if row.section != "blas")


@pytest.mark.gpu
def test_step_on_the_gpu(tmp_path):
    pytest.importorskip("peft")
    assert main(["bench", "step", "--layers", "1", "--tokens", "256", "--output", str(tmp_path)]) == 0
    for row in read_report(tmp_path / "step.json").rows:
        assert [result.value > 0 for result in row.results.values()] == [True, True]
