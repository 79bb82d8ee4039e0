"""Layers go to devices by their sizes alone, and a split model gives the logits of a whole one."""

import itertools
import json
import math
import random
import re

import pytest
import torch

import warpwave as ww
from tests.llm.generation.checkpoints import prompt, save
from tests.llm.generation.replies import assert_greedy, assert_same, served
from warpwave.llm import config, placement
from warpwave.llm.builder import Options, lay_out
from warpwave.llm.placement import GIB, Needs
from warpwave.llm.weights import Stored
from warpwave.quant.formats.checkpoint import Checkpoint, Layer

LLAMA_65B = {
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 8192,
    "intermediate_size": 22016,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "torch_dtype": "float16",
}


def split_before(folder, layer, first, second, dtype="float16"):
    """A gpu_split that starts `second` at that layer of two, or with 2 at the head."""
    shape = config.parse(json.loads((folder / "config.json").read_text()))
    (whole,) = lay_out(shape, Stored(Checkpoint(folder), shape), Options("cpu", dtype)).shares
    head = 0 if shape.tied or layer == 2 else shape.vocab * shape.hidden * getattr(torch, dtype).itemsize
    return [(first, (whole.nbytes - head - 1) / GIB), (second, 1)]


class Sizes:
    """Weights that cannot be read: 4 bits in groups of 128."""

    tied = False

    def nbytes(self, name, shape, dtype):
        if name.endswith("_proj"):
            return Layer(4, shape[1], shape[0], 128, False, "gptq").nbytes + 4 * shape[1]
        return math.prod(shape) * dtype.itemsize


@pytest.fixture
def gpus(monkeypatch):
    """Pretend that there are GPUs with so many GiB free. Returns the list of those that are asked."""

    def pretend(*sizes):
        asked = []
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(sizes))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(sizes))
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        free = {None: 2**50} | {index: int(size * GIB) for index, size in enumerate(sizes)}
        monkeypatch.setattr(placement, "free_bytes", lambda device: (asked.append(device.index), free[device.index])[1])
        return asked

    return pretend


@pytest.mark.parametrize("seed", range(5))
def test_shares_cover_the_layers_in_order_within_budget_and_a_refusal_is_fair(gpus, seed):
    gpus(99, 99, 99)
    choose, outcomes = random.Random(seed), set()
    for _ in range(200):
        layers, table = [choose.randint(1, 9) for _ in range(choose.randint(1, 6))], choose.randint(1, 12)
        needs = Needs(table, layers, table, choose.random() < 0.5, choose.randint(0, 3))
        budgets = [choose.choice([0, choose.randint(1, 40)]) for _ in range(choose.randint(1, 3))]
        try:
            shares = placement.place(needs, None, [budget / GIB for budget in budgets])
        except MemoryError:
            outcomes.add(0)
            assert not any(fits(needs, budgets, cuts) for cuts in cuttings(len(layers) + 1, len(budgets)))
            continue
        outcomes.add(len(shares))
        assert [layer for share in shares for layer in share.layers] == list(range(len(layers)))
        assert all(a.device.index < b.device.index for a, b in itertools.pairwise(shares))
        for share in shares:
            first, last = share is shares[0], share is shares[-1]
            ends = table * (first + last - (first and last and needs.tied))
            assert share.nbytes == ends + needs.scratch + sum(layers[layer] for layer in share.layers)
            assert share.nbytes <= budgets[share.device.index]
    assert {0, 1, 2} <= outcomes


def cuttings(parts, devices):
    return ([0, *cuts, parts] for cuts in itertools.combinations_with_replacement(range(parts + 1), devices - 1))


def fits(needs, budgets, cuts):
    """The parts are the layers, the first with the embeddings, and then the head."""
    parts = [needs.embeddings + needs.layers[0], *needs.layers[1:], needs.head]
    return all(
        start == end
        or needs.scratch + sum(parts[start:end]) - needs.head * (needs.tied and end - start == len(parts)) <= room
        for (start, end), room in zip(itertools.pairwise(cuts), budgets, strict=True)
    )


@pytest.mark.parametrize(
    ("split", "budgets"),
    [
        ("20,24", [("cuda:0", 20), ("cuda:1", 24)]),
        (" 20.5 , 0 ", [("cuda:0", 20.5), ("cuda:1", 0)]),
        ([20, 24], [("cuda:0", 20), ("cuda:1", 24)]),
        (20, [("cuda:0", 20)]),
        ("20, cpu=64", [("cuda:0", 20), ("cpu", 64)]),
        ("cpu=64,20", [("cpu", 64), ("cuda:0", 20)]),
        ("1=24,cuda:0=20", [("cuda:1", 24), ("cuda:0", 20)]),
        ({1: 24, "cpu": 8}, [("cuda:1", 24), ("cpu", 8)]),
    ],
    ids=str,
)
def test_a_split_is_read_as_people_write_it(gpus, split, budgets):
    gpus(24, 24)
    assert [(str(device), nbytes / GIB) for device, nbytes in placement.parse(split)] == budgets


@pytest.mark.parametrize("split", ["", "20;24", "20,,24", "-1", "nan", "inf", "cpu=1=2", [], [None], True], ids=repr)
def test_a_bad_split_is_shown_a_good_one(gpus, split):
    gpus(24, 24)
    with pytest.raises(ValueError, match=r'^gpu_split is .*"20,24"'):
        placement.parse(split)


def test_a_split_over_more_gpus_than_there_are_is_refused(gpus):
    gpus(24)
    with pytest.raises(ValueError, match="there is no GPU cuda:1: PyTorch finds 1"):
        placement.parse("20,24")


@pytest.mark.parametrize("split", ["24,24", "20,24", "auto", None])
def test_a_65b_model_with_2k_of_context_fits_two_cards_of_24_gib(gpus, split):
    asked = gpus(24, 24, 24)
    layout = lay_out(config.parse(LLAMA_65B), Sizes(), Options(gpu_split=split))
    assert (layout.context, layout.dtype) == (2048, torch.float16)
    assert [share.device.index for share in layout.shares] == [0, 1]
    assert 32 * GIB < layout.weight_bytes < 34 * GIB
    working = sum(share.nbytes for share in layout.shares) - layout.weight_bytes - 5 * GIB  # That is the cache.
    assert 2 * 1.03 * GIB < working < 3 * GIB  # On an H100, the whole model takes 1.03 GiB beyond those.
    assert 2 not in asked


def test_a_model_that_fits_the_first_gpu_leaves_the_others_alone(gpus):
    asked = gpus(80, 80)
    assert len(lay_out(config.parse(LLAMA_65B), Sizes(), Options()).shares) == 1
    assert set(asked) == {0}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"needs 40\.\d\d GiB, in whole layers.* the free memory is 16.00 GiB on cuda:0 and 20.00 GiB on cuda:1"),
        ({"device": "1"}, r"needs 39\.\d\d GiB, with its cache .* the free memory is 20.00 GiB on cuda:1\."),
        ({"gpu_split": "10,10"}, r"needs 40\.\d\d GiB.* gpu_split allows 10.00 GiB on cuda:0 and 10.00 GiB on cuda:1"),
        ({"gpu_split": "24,24"}, r"needs 23\.\d\d GiB on cuda:0, where 16.00 GiB is free"),
    ],
)
def test_too_little_memory_is_said_with_the_amounts(gpus, options, message):
    gpus(16, 20)
    with pytest.raises(MemoryError, match=message):
        lay_out(config.parse(LLAMA_65B), Sizes(), Options(**options))


def test_too_little_memory_is_said_before_any_weight_is_read_and_the_amount_is_enough(four_bit, monkeypatch):
    with monkeypatch.context() as patch:
        for reader in ("tensor", "linear", "unpacked"):
            patch.setattr(Checkpoint, reader, lambda *_: pytest.fail("a weight was read"))
        with pytest.raises(MemoryError) as refusal:
            ww.load(four_bit.folder, gpu_split="cpu=0.0001")
    needed = float(re.search(r"needs ([\d.]+) MiB", str(refusal.value))[1])
    assert ww.load(four_bit.folder, gpu_split={"cpu": (needed + 0.01) / 1024}).device.type == "cpu"
    with pytest.raises(MemoryError):
        ww.load(four_bit.folder, gpu_split={"cpu": (needed - 0.01) / 1024})


@pytest.mark.parametrize(
    ("options", "saved", "dtype"),
    [
        ({}, "float16", torch.float16),
        ({}, "float32", torch.bfloat16),
        ({"device": "auto", "dtype": "auto", "cache_dtype": "auto"}, "float16", torch.float16),
        ({"gpu_split": "20,cpu=200"}, "bfloat16", torch.bfloat16),
        ({"device": "cpu"}, "float16", torch.float32),
        ({"gpu_split": "0,cpu=200"}, "float16", torch.float32),
    ],
)
def test_the_dtype_follows_the_devices(gpus, options, saved, dtype):
    gpus(80)
    assert lay_out(config.parse(LLAMA_65B | {"torch_dtype": saved}), Sizes(), Options(**options)).dtype == dtype


@pytest.mark.parametrize(
    "devices",
    [("cpu", "cpu"), *(pytest.param(x, marks=pytest.mark.gpu) for x in itertools.permutations(["cpu", "cuda:0"]))],
    ids="-".join,
)
@pytest.mark.parametrize(("layer", "tied"), [(1, False), (1, True), (2, False)])
def test_a_split_model_matches_transformers(tmp_path, devices, layer, tied):
    folder, twin = save(tmp_path, "llama", "gptq", tie_word_embeddings=tied, tokenizer=False)
    dtype = "float16" if "cuda:0" in devices else "float32"
    model = ww.load(folder, gpu_split=split_before(folder, layer, *devices, dtype), dtype=dtype)
    stages = model.network.stages
    assert [(str(stage.device), len(stage.blocks)) for stage in stages] == [
        (devices[0], layer),
        (devices[1], 2 - layer),
    ]
    assert all(x.device == stage.device for stage in stages for x in [*stage.parameters(), *stage.buffers()])
    assert [keys.device for keys, _ in model.engine.cache.pages.values()] == [
        stages[0].device,
        stages[2 - layer].device,
    ]
    assert model.engine.graphed == [device != "cpu" for device in devices]
    assert_same(model, twin, 40)
    assert_greedy(twin, served(model, [prompt(3), prompt(62), prompt(9)], 6))
