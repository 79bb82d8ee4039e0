"""Tiles from the tuning cache: which calls take them, and which entries are refused."""

import json
import shutil
import warnings
from pathlib import Path

import pytest
import torch

import warpwave as ww
from warpwave.attn import execute, tuned
from warpwave.attn.overrides import overrides, pinned
from warpwave.attn.problem import NO_INDICES, Options
from warpwave.attn.tuning import Tiles
from warpwave.runtime import queues, tuning
from warpwave.runtime.target import Target

pytest.importorskip("triton")
VERSION_1 = Path(__file__).parent / "data/tuning-v1.json"
RADEON = Target("amd", "gfx1100", "Example Radeon", 48, triton=(3, 6))
OURS = Tiles(16, 32, 2, 2)


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPWAVE_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "triton_key", lambda: "3.6.0")
    yield tuning.location()
    tuning.forget()


@pytest.fixture
def x(device):
    """For whose dtype and head dim every pass is tuned."""
    x = torch.randn(1, 40, 2, 32, dtype=torch.float16, device=device)
    entries = {tuned.key_of("float16", 32, name): {"tiles": tuned.fields_of(OURS)} for name in tuned.PASSES}
    tuned.CACHE.store(queues.queue_of(x.device).target, entries)
    return x


def on_the_radeon():
    x = torch.empty(1, 9, 2, 64, dtype=torch.float16)
    return overrides(execute.describe(x, x, x, NO_INDICES, Options()), RADEON)


def is_tuned(q, v=None, **options):
    plan = ww.explain(q, q, q if v is None else v, backend="portable", **options)
    (answer,) = {tiles.source == tuned.SOURCE for tiles in plan.tiles.values()}
    return answer


def test_a_version_1_file_opens(path):
    shutil.copy(VERSION_1, path)
    assert on_the_radeon() == {
        "forward": Tiles(64, 32, 4, 2, waves_per_eu=3, source=tuned.SOURCE),
        "dkdv": Tiles(32, 64, 4, 1, apart=True, chunk=32, source=tuned.SOURCE),
    }


@pytest.mark.parametrize(
    "change",
    [
        {"block_q": 48},
        {"block_q": 64.0},
        {"block_kv": 2**40},
        {"block_kv": None},
        {"warps": -4},
        {"warps": "4"},
        {"stages": True},
        {"stages": 99},
        {"apart": True},
        {"mfma": 32},
        {"colour": 1},
        {"source": "x"},
        {"block_q": 256, "block_kv": 256, "warps": 1},
    ],
    ids=str,
)
def test_absurd_tiles_give_one_warning_and_the_shipped_table(path, change):
    document = json.loads(VERSION_1.read_text())
    entries = document["gpus"][tuning.gpu_key(RADEON)]["3.6.0"]["attention"]
    entries["portable float16 64 forward"]["tiles"] |= change
    path.write_text(json.dumps(document))
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        assert on_the_radeon() == on_the_radeon() == {}
    (warning,) = warned
    assert "portable float16 64 forward" in str(warning.message)


def test_the_entries_of_a_later_release_are_passed_over(path):
    path.write_text(VERSION_1.read_text().replace("portable float16 64 dkdv", "decode float16 64"))
    assert on_the_radeon().keys() == {"forward"}


def test_plain_calls_take_them_and_explain_says_so(x, ints):
    assert "measured on this card" in str(ww.explain(x, x, x, backend="portable"))
    assert is_tuned(x, causal=True)
    assert is_tuned(x, window=(3, 0))
    assert is_tuned(x[0], layout="thd", seqs=ww.Sequences(ints([0, 9, 40])))


def test_calls_that_were_not_checked_keep_the_shipped_tiles(x, ints):
    scores, heads, rows = x.new_zeros(40, 40), x.new_ones(2), ints([[0] * 40])
    for options in (
        {"bias": scores},
        {"mask": scores == 0},
        {"mask": lambda b, h, q_idx, kv_idx: (q_idx + kv_idx) % 2 == 0},
        {"mask": ww.KeySpans(rows, rows + 9)},
        {"score_mod": lambda score, b, h, q_idx, kv_idx: score * 2},
        {"dropout": 0.1},
        {"softcap": 5.0},
        {"alibi": heads},
        {"sinks": heads},
        {"window": (3, None)},
    ):
        assert not is_tuned(x, **options), options
    assert not any([is_tuned(x.float()), is_tuned(x.bfloat16()), is_tuned(x[..., :24]), is_tuned(x, x[..., :16])])


def test_pinned_tiles_come_first(x):
    with pinned({"dq": Tiles(32, 32, 4, 1)}):
        tiles = ww.explain(x, x, x, backend="portable").tiles
    assert (tiles["forward"][:4], tiles["dq"][:4]) == (OURS[:4], (32, 32, 4, 1))


@pytest.mark.real_buffers
def test_a_compiled_call_runs_on_them_and_the_file_is_read_once(x, monkeypatch):
    reads, decode = [], tuning._decode
    monkeypatch.setattr(tuning, "_decode", lambda data: reads.append(data) or decode(data))
    plans, make_plan = [], execute.make_plan
    monkeypatch.setattr(execute, "make_plan", lambda *args: plans.append(make_plan(*args)) or plans[-1])
    attend = torch.compile(lambda x: ww.attention(x, x, x, backend="portable"), fullgraph=True, backend="aot_eager")
    outs = [attend(x), attend(x), ww.attention(x[:, :19], x, x, backend="portable")]
    assert len(reads) == 1
    assert {plan.tiles["forward"] for plan in plans} == {OURS._replace(source=tuned.SOURCE)}
    torch.testing.assert_close(outs[1], ww.attention(x, x, x, backend="reference"), atol=2e-3, rtol=2e-3)


def test_a_cap_on_registers_is_shown_and_must_let_a_program_launch():
    capped, target = Tiles(256, 64, 16, 2, registers=168), Target("nvidia", "sm90", "H100", units=132)
    assert str(capped).endswith("at most 168 registers")
    assert "too large" in tuned.absurd(capped, "forward", 128, target)
    assert tuned.absurd(capped._replace(registers=128), "forward", 128, target) is None


def test_every_field_of_tiles_is_tuned_or_does_nothing_to_plain_attention():
    assert {*Tiles._fields} - {"resident", "source"} == tuned.VALUES.keys()
