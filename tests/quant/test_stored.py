"""The packed form, and a layer in a `state_dict`."""

import copy
import pathlib
import random

import pytest
import safetensors.torch
import torch

from tests.quant.layers import assert_accurate, from_codes, random_layer
from warpwave.quant.packed import Unpacked, pack, unpack
from warpwave.quant.problem import BITS

VERSION_1 = pathlib.Path(__file__).with_name("version_1.safetensors")
"""The layers of `PINNED`, as the first release saved them. Never write it again."""
PINNED = {"2-plain": 16, "3-shuffled": 48, "4-plain": 128, "4-shuffled": 32, "4-uneven": 32, "8-plain": -1}
KINDS = [{}, {"order": "shuffled"}, {"order": "uneven"}, {"bits": 3, "group_size": 32}, {"bits": 8, "group_size": -1}]


def pinned(name):
    """Of 136 inputs and 24 outputs, made with no random numbers."""
    bits, order, size = int(name[0]), name[2:], PINNED[name] % 137
    k, g, n = torch.arange(136), torch.arange(-(-136 // size))[:, None], torch.arange(24)
    g_idx = {"plain": k // size, "shuffled": k * 29 % 136 // size, "uneven": k * k % 7 % len(g)}[order]
    codes, zeros = (k[:, None] ** 2 * 31 + n * (k[:, None] + 17)) % 257 % 2**bits, (g * 53 + n * 11) % 2**bits
    scales = ((g * 24 + n - 9.5) / 1024).half()
    return from_codes(codes, zeros, scales, g_idx, (n / 8).half(), bits=bits, group_size=PINNED[name])


def assert_holds(layer, made):
    assert torch.equal(layer.dequantize().double(), made.weights)
    x = torch.randn(3, layer.in_features, dtype=torch.float16, device=made.weights.device)
    assert_accurate(layer(x), x, made.weights, made.bias)


@pytest.mark.parametrize("seed", range(40))
def test_unpacking_gives_back_what_was_packed(seed):
    pick, _ = random.Random(seed), torch.manual_seed(seed)
    bits, inputs, outputs = BITS[seed % 4], pick.randint(1, 900), pick.randint(1, 200)
    size = pick.choice([16, 17, 32, 100, 128, inputs])
    count, plain = -(-inputs // size), torch.arange(inputs) // size
    g_idx = pick.choice([plain, plain[torch.randperm(inputs)], torch.randint(count, (inputs,))])
    codes, zeros = (torch.randint(2**bits, (outputs, n), dtype=torch.uint8) for n in (inputs, count))
    scales = torch.randn(outputs, count).to(pick.choice([torch.float16, torch.bfloat16]))
    back = unpack(pack(Unpacked(bits, inputs, lambda start, end: codes[start:end], zeros, scales, g_idx)))
    assert (back.bits, back.inputs) == (bits, inputs)
    assert torch.equal(back.codes(0, outputs), codes)
    assert torch.equal(back.codes(outputs // 32 * 32, outputs), codes[outputs // 32 * 32 :])
    assert torch.equal(back.g_idx.long(), g_idx)
    assert torch.equal(back.zeros[:, g_idx], zeros[:, g_idx])
    assert torch.equal(back.scales[:, g_idx], scales.float()[:, g_idx])


def test_every_finite_float16_scale_is_held_exactly():
    scales = torch.arange(-(2**15), 2**15).short().view(torch.float16).nan_to_num(0, 0, 0).view(1, -1)
    made = from_codes(torch.full((8, 2**16), 14), torch.full((1, 2**16), 15), scales)
    assert torch.equal(made.layer.dequantize().double(), made.weights)


def test_float32_scales_keep_16_significant_bits():
    made = random_layer(256, 64, scales=torch.float32)
    assert torch.allclose(made.layer.dequantize().double(), made.weights, rtol=2**-16, atol=0)


@pytest.mark.parametrize("name", PINNED)
def test_format_version_1_opens(device, name):
    model = torch.nn.ModuleDict({key: random_layer(136, 24, bias=True).layer for key in PINNED})
    model.load_state_dict(safetensors.torch.load_file(VERSION_1))
    made = pinned(name)
    assert model[name].packing.bits == int(name[0])
    model[name].backend = "reference"
    assert_holds(model[name].to(device), made._replace(weights=made.weights.to(device), bias=made.bias.to(device)))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("saved", KINDS, ids=str)
def test_a_saved_layer_loads_into_one_of_any_kind(device, tmp_path, saved, assign):
    where = {"device": device, "backend": "reference"}
    made = random_layer(200, 40, bias=True, **saved, **where)
    safetensors.torch.save_model(torch.nn.Sequential(made.layer), tmp_path / "layer.safetensors")
    for kind in KINDS:
        layer = random_layer(200, 40, bias=True, **kind, **where).layer
        state = safetensors.torch.load_file(tmp_path / "layer.safetensors", device)
        torch.nn.Sequential(layer).load_state_dict(state, assign=assign)
        assert_holds(layer, made)
        assert layer.state_dict().keys() == made.layer.state_dict().keys()
        assert (layer.qweight.data_ptr() == state["0.qweight"].data_ptr()) == assign


def test_a_layer_that_has_run_multiplies_by_what_is_loaded(where):
    first = random_layer(256, 48, bias=True, **where)
    assert_holds(first.layer, first)
    for order in ("plain", "shuffled", "shuffled", "plain"):
        other = random_layer(256, 48, order=order, bias=True, **where)
        first.layer.load_state_dict(other.layer.state_dict())
        assert_holds(first.layer, other)


def test_a_layer_on_the_meta_device_takes_assigned_weights(made, where):
    layer = random_layer(256, 48, bias=True, **where).layer.to("meta")
    layer.load_state_dict(made.layer.state_dict(), assign=True)
    assert_holds(layer, made)


def test_torch_save_needs_no_pickled_class(made, where, tmp_path):
    torch.save(made.layer.state_dict(), tmp_path / "layer.pt")
    layer = random_layer(256, 48, bias=True, **where).layer
    layer.load_state_dict(torch.load(tmp_path / "layer.pt", weights_only=True))
    assert_holds(layer, made)


def changed(index, value):
    return lambda x: x.index_fill(0, torch.tensor(index), value)


@pytest.mark.parametrize(
    ("order", "name", "damage", "message"),
    [
        ("plain", "qweight", lambda x: x[:-1], r"0\.qweight is torch.int32 \(2, 2, 16, 16\)"),
        ("plain", "qweight", lambda x: x.half(), r"0\.qweight is torch.float16"),
        ("plain", "pairs", lambda x: None, r"0\.pairs is absent"),
        ("plain", "pairs", lambda x: x.tolist(), r"0\.pairs is a list"),
        ("plain", "_extra_state", lambda x: None, r"0\._extra_state is missing"),
        ("plain", "_extra_state", lambda x: x.float(), "not a QuantLinear's header"),
        ("plain", "_extra_state", lambda x: x[:-1], "damaged"),
        ("plain", "_extra_state", changed(0, 2), "version 2"),
        ("plain", "_extra_state", changed(1, 5), "damaged"),
        ("plain", "_extra_state", changed(1, 8), r"0\.qweight"),
        ("plain", "_extra_state", changed(2, 208), "208 inputs"),
        ("plain", "_extra_state", changed(4, 32), "damaged"),
        ("shuffled", "order", changed(0, 200), r"0\.order must hold each"),
        ("shuffled", "order", torch.zeros_like, r"0\.order must hold each"),
        ("shuffled", "order", lambda x: x[1:], r"0\.order is"),
        ("uneven", "groups", changed(7, 2), r"0\.groups must lie"),
        ("uneven", "groups", changed(7, -1), r"0\.groups must lie"),
        ("uneven", "groups", lambda x: None, r"0\.groups is absent"),
    ],
)
def test_a_damaged_entry_is_named_and_changes_nothing(order, name, damage, message):
    state = random_layer(200, 40, order=order, bias=True).layer.state_dict(prefix="0.")
    state[f"0.{name}"] = damage(state[f"0.{name}"])
    made = random_layer(200, 40, bits=2, bias=True, backend="reference")
    with pytest.raises(RuntimeError, match=message):
        torch.nn.Sequential(made.layer).load_state_dict({k: x for k, x in state.items() if x is not None}, strict=False)
    assert_holds(made.layer, made)


def test_a_state_without_the_layer_leaves_it_alone():
    made = random_layer(200, 40, order="shuffled", backend="reference")
    assert "qweight" in made.layer.load_state_dict({}, strict=False).missing_keys
    assert_holds(made.layer, made)


def test_a_deep_copy_shares_nothing(made):
    twin = copy.deepcopy(made.layer)
    for tensor in made.layer.state_dict().values():
        tensor.zero_()
    assert_holds(twin, made)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_casting_a_layer_leaves_its_scales_exact(dtype):
    made = random_layer(200, 40, order="shuffled", bias=True)
    assert made.layer.to(dtype).bias.dtype == dtype
    assert torch.equal(made.layer.dequantize().double(), made.weights)


def test_a_float32_bias_is_added_to_16_bit_rows(made, device, row_counts):
    made.layer.float()
    for rows in row_counts[:: max(len(row_counts) - 1, 1)]:
        x = torch.randn(rows, 256, dtype=torch.float16, device=device)
        assert_accurate(made.layer(x), x, made.weights, made.bias)
