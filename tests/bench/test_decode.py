import math
from functools import partial

import pytest
import torch

import warpwave as ww
from tests.bench.fakes import FakeMeter
from warpwave.bench import meter, race
from warpwave.bench.decode import calls, cases, sections, targets, timing
from warpwave.bench.decode.cases import Case
from warpwave.bench.results import Result, Row, read_report
from warpwave.cli.main import main
from warpwave.runtime.target import Target

CPU = torch.device("cpu")
TINY = {"shapes": ((1, 8), (2, 24)), "large_bytes": 10_000, "long_tokens": 48, "copy_bytes": 4000}
TINY |= {"uneven_lengths": (41, 3, 3), "chunk": (5, 20), "page": 4}


def timed(case, calls):
    """In GB/s."""
    rotation = timing.rotation_of(case, CPU)
    results = race.race(FakeMeter(), {name: race.Entrant(True, call, rotation) for name, call in calls.items()})
    return {name: race.rate(result, case.bytes / 1e9) for name, result in results.items()}


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setenv("WARPWAVE_BACKEND", "reference")
    monkeypatch.setattr(meter, "Meter", FakeMeter)
    monkeypatch.setattr(race, "ROTATION_BYTES", 1)
    monkeypatch.setattr(race, "LEAST_CALLS", 2)
    monkeypatch.setattr(sections, "DecodeBench", partial(sections.DecodeBench, **TINY))


def run(folder, *options):
    status = main(["bench", "decode", "--dims", "16", *options, "--output", str(folder)])
    return status, read_report(folder / "decode.json")


def test_every_section_reports_its_rate_and_the_targets_come_last(on_cpu, tmp_path, capsys):
    status, report = run(tmp_path)
    assert status == 0
    assert report.command == "warpwave bench decode --only peers copy pages uneven float8 prefill --dims 16"
    token = 8 * 16 * 2 * 2 / 1e3  # GB/s for one token's K and V in a microsecond
    flops = 4 * 32 * 16 * (16 + 17 + 18 + 19 + 20) / 1e6
    wanted = [
        ("peers", "fastest", 8 * token, 8 * token),
        ("peers", "fastest", 48 * token, 48 * token),
        ("copy", "fastest", 48 * token, 8),
        ("pages", "contiguous", 8 * token, 8 * token),
        ("pages", "contiguous", 48 * token, 48 * token),
        ("uneven", "even", 47 * token, 47 * token),
        ("float8", "bf16", 48, 48),
        *[("prefill", "attention", flops, flops)] * 2,
    ]
    for row, (section, peer, *values) in zip(report.rows, wanted, strict=True):
        assert (row.section, row.rivals()) == (section, [peer])
        assert [row.results[name].value for name in ("warpwave", peer)] == pytest.approx(values)
    peers = report.rows[0].results
    assert [peers[f"flash {form}"].status for form in ("gqa", "folded")] == ["ok", "ok"]
    assert peers["cudnn gqa"].status == "skipped"
    assert peers["cudnn gqa"].reason
    ending = (tmp_path / "decode.md").read_text().partition("## Targets")[2]
    assert ending in capsys.readouterr().out
    verdicts = [line.split("|")[3].strip() for line in ending.splitlines()[4:]]
    assert verdicts == ["missed", "met", "met", "met", "met", "missed"]
    assert not (tmp_path / "decode.png").exists()


def test_a_wrong_baseline_of_ours_fails_the_command(on_cpu, monkeypatch, tmp_path):
    real = ww.cached_attention
    monkeypatch.setattr(ww, "cached_attention", lambda *x, **o: real(*x, **o) * (1 + (o["page_table"] is None)))
    status, report = run(tmp_path, "--only", "pages")
    assert status == 1
    assert [result.status for result in report.rows[0].results.values()] == ["ok", "wrong"]
    assert next(targets.verdicts(report.rows))[2:] == ["incomplete", "0.952", "-", "0 of 2"]


def test_a_case_too_large_for_the_gpu_costs_only_its_row(on_cpu, monkeypatch, tmp_path):
    def rotation_of(case, device):
        if len(case.lengths) == 1:
            raise torch.OutOfMemoryError
        return timing.rotation_of(case, device)

    monkeypatch.setattr(sections, "rotation_of", rotation_of)
    status, report = run(tmp_path, "--only", "peers")
    assert (status, [row.results["warpwave"].status for row in report.rows]) == (0, ["skipped", "ok"])


def test_only_calls_that_are_right_for_every_request_of_every_cache_are_timed(on_cpu):
    case, seen = Case((400, *[1] * 7), 16, page=4, heads=2, kv_heads=1), []

    def stale(cache):
        seen.append(cache)
        return calls.cached(seen[0])

    def long_request_off(cache):
        return calls.cached(cache) * torch.tensor([1.1, *[1] * 7]).view(-1, 1, 1, 1)

    def too_far(cache):
        return calls.cached(cache._replace(lengths=cache.lengths + (cache.lengths == 1)))

    entrants = {"right": calls.cached, "stale": stale, "off": long_request_off, "far": too_far, "crash": math.sqrt}
    results = timed(case, entrants)
    assert [result.status for result in results.values()] == ["ok", "wrong", "wrong", "wrong", "failed"]
    assert [result.value for result in results.values()] == [pytest.approx(407 * 64 / 1e3), *[None] * 4]
    assert "not finite" in results["far"].reason


@pytest.mark.parametrize(("float8", "caches", "count"), [(False, 3, 9), (True, 5, 10)])
def test_a_graph_goes_round_enough_distinct_caches(monkeypatch, float8, caches, count):
    monkeypatch.setattr(race, "ROTATION_BYTES", 5 * 8 * 32)
    monkeypatch.setattr(FakeMeter, "replay_seconds", lambda self, replay, calls: [calls / len(replay())])
    case, seen = Case((8,), 16, float8=float8, heads=1, kv_heads=1), []
    call = lambda cache: seen.append(cache.k.data_ptr()) or cases.expected(case, cache)  # noqa: E731
    assert timed(case, {"": call})[""].value == case.bytes / 1e9
    assert len(set(seen)) == caches
    assert seen[:count] == seen[:caches] * (count // caches)


@pytest.mark.parametrize(("page", "float8"), [(None, False), (None, True), (3, False), (16, True)])
def test_the_right_answer_is_the_same_in_pieces_and_agrees_with_the_reference(monkeypatch, page, float8):
    case = Case((19, 4, 33), 8, page, float8, queries=3, heads=6, kv_heads=3)
    cache = case.cache(CPU, 0)
    whole = cases.expected(case, cache)
    monkeypatch.setattr(cases, "SCORES_AT_ONCE", 1)
    torch.testing.assert_close(cases.expected(case, cache), whole)
    wide = cache._replace(q=cache.q.float())
    wide = wide if float8 else wide._replace(k=cache.k.float(), v=cache.v.float())
    torch.testing.assert_close(calls.cached(wide, backend="reference"), whole)
    assert cache.k.float().isfinite().sum() * 2 * cache.k.element_size() == case.bytes
    if page == 3:
        assert cache.page_table[2].tolist() != sorted(cache.page_table[2].tolist())


def test_a_target_is_met_only_if_every_case_was_timed():
    def row(dim, ours):
        return Row("peers", "", {"dim": dim}, "", "GB/s", {"a": Result(True, value=ours), "b": Result(False, value=2)})

    rows = [row(64, 8), row(64, 1), row(128, 4), row(128, None)]
    assert [cells[1:] for cells in targets.verdicts(rows)] == [
        ["64", "met", "1.050", "1.414", "2 of 2"],
        ["128", "incomplete", "1.050", "2.000", "1 of 2"],
        ["64", "missed", "0.970", "0.500", "2 of 2"],
        ["128", "incomplete", "0.970", "2.000", "1 of 2"],
    ]


def test_the_graph_clock_leaves_out_the_first_replay_and_divides_by_the_calls(monkeypatch):
    replays = []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.at = sum(replays)

        def elapsed_time(self, end):
            return end.at - self.at

    monkeypatch.setattr(meter, "target_of", lambda device: Target("", "sm90", "sm90"))
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: None)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    seconds = meter.Meter.replay_seconds(FakeMeter(), lambda: replays.append(8 if replays else 99), 4)
    assert seconds == [0.002] * meter.REPLAYS_A_TURN


@pytest.mark.gpu
def test_decode_on_the_gpu(monkeypatch, tmp_path):
    sizes = {"shapes": ((2, 1024),), "large_bytes": 1, "long_tokens": 1, "copy_bytes": 1 << 24}
    sizes |= {"uneven_lengths": (2048, 64, 64), "chunk": (256, 1024)}
    monkeypatch.setattr(race, "ROTATION_BYTES", 1 << 24)
    monkeypatch.setattr(sections, "DecodeBench", partial(sections.DecodeBench, **sizes))
    status, report = run(tmp_path, "--dims", "128")
    assert (status, len(report.rows)) == (0, 7)
    assert all(row.results[name].value > 0 for row in report.rows for name in ("warpwave", *row.rivals()))
