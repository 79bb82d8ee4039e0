"""One layer's tensors in each format, and back to GPTQ's."""

import random

import numpy as np
import pytest
import torch

import warpwave as ww
from tests.quant.formats.written import matrix, tensors_of
from tests.quant.layers import stream
from warpwave.quant import packed
from warpwave.quant.formats import awq, bitstream, compressed_tensors, gptq


def weights_of(source):
    return ww.QuantLinear(packed.pack(source)).dequantize().cpu()


def on(device, tensors):
    return {name: x.to(device) for name, x in tensors.items()}


def drawn(seed, widths=(2, 3, 4, 8), multiple=1, orders=("plain", "shuffled", "uneven")):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    size, dtype = choose.choice([-1, 16, 24, 32, 128, 1024]), choose.choice([torch.float16, torch.bfloat16])
    sizes = choose.randint(1, 300), choose.randint(1, 70) * multiple
    return matrix(*sizes, choose.choice(widths), size, order=choose.choice(orders), lowest=0, dtype=dtype), size


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("count", [1, 10, 11, 22, 32, 33, 100])
def test_values_lie_in_a_little_endian_stream(bits, count):
    values = torch.randint(2**bits, (3, count), dtype=torch.uint8)
    assert torch.equal(bitstream.write(values, bits), stream(values, bits))
    assert torch.equal(bitstream.read(stream(values, bits), bits, count), values)


@pytest.mark.parametrize("format", gptq.FORMATS)
@pytest.mark.parametrize("seed", range(30))
def test_gptq_is_read_exactly_and_written_back_bit_for_bit(seed, format, device):
    made, size = drawn(seed)
    given = on(device, tensors_of(made, format))
    layer = ww.QuantLinear.from_gptq(**given, bits=made.bits, group_size=size, format=format)
    assert torch.equal(layer.dequantize().cpu(), made.weights)
    written = gptq.write(packed.unpack(layer.packed), format)
    for name, x in tensors_of(made, format).items():
        assert torch.equal(given[name].cpu(), x), f"{name} was modified"
        assert torch.equal(written[name].double(), x.double()) and written[name].is_contiguous()


@pytest.mark.parametrize("seed", range(12))
def test_awq_is_read_exactly_and_converts_to_gptq(seed, device):
    made, size = drawn(seed, widths=[4], multiple=8, orders=["plain"])
    source = awq.read(**on(device, tensors_of(made, "awq")), bias=None, group_size=size)
    assert torch.equal(weights_of(source), made.weights)
    assert torch.equal(gptq.write(source, "gptq")["qweight"], tensors_of(made, "gptq")["qweight"])


def test_awq_words_hold_their_even_columns_first():
    qweight, qzeros = torch.tensor([[0x76543210]], dtype=torch.int32), torch.zeros(1, 1, dtype=torch.int32)
    source = awq.read(qweight, qzeros, torch.ones(1, 8), None, group_size=-1)
    assert weights_of(source).flatten().tolist() == [0, 4, 1, 5, 2, 6, 3, 7]


def read_compressed(tensors, bits, size):
    absent = {"weight_zero_point": None, "weight_g_idx": None, "bias": None}
    return compressed_tensors.read(**absent | tensors, bits=bits, group_size=size)


@pytest.mark.parametrize("seed", range(12))
def test_compressed_tensors_is_read_exactly_and_converts_to_gptq(seed, device):
    made, size = drawn(seed, widths=[4, 8], orders=["plain", "shuffled"])
    source = read_compressed(on(device, tensors_of(made, "compressed-tensors")), made.bits, size)
    assert torch.equal(weights_of(source), made.weights)
    assert torch.equal(gptq.write(source, "gptq_v2")["qzeros"], tensors_of(made, "gptq_v2")["qzeros"])


@pytest.mark.parametrize("bits", [4, 8])
def test_compressed_tensors_may_have_no_zero_points_or_unpacked_ones_and_an_unset_order(bits):
    made = matrix(64, 24, bits, sym=True)
    assert torch.equal(weights_of(read_compressed(tensors_of(made, "compressed-tensors"), bits, 32)), made.weights)
    made = matrix(64, 24, bits, lowest=0)
    old = {"weight_zero_point": (made.zeros.T - 2 ** (bits - 1)).to(torch.int8), "weight_g_idx": torch.full((64,), -1)}
    source = read_compressed(tensors_of(made, "compressed-tensors") | old, bits, 32)
    assert torch.equal(weights_of(source), made.weights)


@pytest.mark.parametrize("format", ["gptq", "awq", "compressed-tensors"])
def test_a_matrix_of_several_pieces_is_read_whole(format):
    made = matrix(1024, 200, group_size=128)
    tensors = tensors_of(made, format)
    if format == "gptq":
        source = gptq.read(**tensors, bias=None, bits=4, group_size=128, format=format)
    else:
        source = awq.read(**tensors, bias=None, group_size=128) if format == "awq" else read_compressed(tensors, 4, 128)
    assert len(list(packed.pieces(packed.pack(source).packing, torch.device("cpu")))) > 1
    assert torch.equal(weights_of(source), made.weights)


def test_a_zero_point_of_0_borrows_from_its_neighbour_in_version_1():
    qzeros = torch.tensor([[0x3A987065 - 0x11111111]], dtype=torch.int32)
    layer = ww.QuantLinear.from_gptq(torch.zeros(1, 8, dtype=torch.int32), qzeros, -torch.ones(1, 8))
    assert layer.dequantize()[:, 0].tolist() == [5, 6, 0, 7, 8, 9, 10, 3]


@pytest.mark.parametrize(
    ("scale", "dtype"), [(0.5, torch.float16), (2**-40, torch.bfloat16), (1 + 2**-14, torch.float32)]
)
def test_written_scales_lose_nothing(scale, dtype):
    made = matrix(32, 8)._replace(scales=torch.full((1, 8), scale))
    layer = ww.QuantLinear.from_gptq(**tensors_of(made, "gptq"), group_size=32)
    scales = gptq.write(packed.unpack(layer.packed), "gptq")["scales"]
    assert scales.dtype == dtype and scales.eq(scale).all()


def strided(x):
    return torch.stack([x, x], -1)[..., 1] if x.dim() == 1 else x.T.contiguous().T


ACCEPTED = {
    "no g_idx": {"g_idx": lambda x: None},
    "empty g_idx": {"g_idx": lambda x: torch.tensor([])},
    "all-zero g_idx": {"g_idx": torch.zeros_like},
    "int64 g_idx": {"g_idx": torch.Tensor.long},
    "g_idx on the CPU": {"g_idx": torch.Tensor.cpu},
    "float32 scales": {"scales": torch.Tensor.float},
    "parameters": {"scales": torch.nn.Parameter, "bias": torch.nn.Parameter},
    "strided": dict.fromkeys(["qweight", "qzeros", "scales", "g_idx", "bias"], strided),
    "numpy integers": {"bits": np.int64, "group_size": np.int32},
}


def arguments(made, device="cpu"):
    tensors = tensors_of(made, "gptq") | {"bias": torch.randn(made.codes.shape[1]).half()}
    return on(device, tensors) | {"bits": 4, "group_size": 32, "format": "gptq"}


@pytest.mark.parametrize("changes", ACCEPTED.values(), ids=ACCEPTED)
def test_from_gptq_takes_tensors_as_people_have_them(changes, device):
    made = matrix(80, 24)
    given = arguments(made, device)
    layer = ww.QuantLinear.from_gptq(**given | {name: change(given[name]) for name, change in changes.items()})
    assert torch.equal(layer.dequantize().cpu(), made.weights)
    assert torch.equal(layer.bias, given["bias"])
    assert not any(x.requires_grad for x in (*layer.parameters(), *layer.buffers()))


@pytest.mark.parametrize(("inputs", "outputs", "size"), [(0, 8, 32), (0, 8, -1), (32, 0, 32)])
def test_an_empty_matrix_is_a_layer(inputs, outputs, size):
    groups, words = 1 if size == -1 else inputs // size, torch.zeros((), dtype=torch.int32)
    tensors = words.expand(inputs // 8, outputs), words.expand(groups, outputs // 8), torch.ones(groups, outputs)
    layer = ww.QuantLinear.from_gptq(*tensors, group_size=size)
    assert torch.equal(layer(torch.ones(2, inputs)), torch.zeros(2, outputs))


def poisoned(value):
    return lambda x: x.flatten().index_fill(0, torch.tensor(5), value).view_as(x)


REFUSED = [
    ("qweight", torch.Tensor.numpy, "qweight must be a tensor, not ndarray"),
    ("qzeros", lambda x: None, "qzeros must be a tensor, not NoneType"),
    ("g_idx", torch.Tensor.tolist, "g_idx must be a tensor, not list"),
    ("bias", lambda x: True, "bias must be a tensor, not bool"),
    ("qweight", torch.Tensor.long, "qweight has dtype int64; it must be int32"),
    ("qzeros", torch.Tensor.half, "qzeros has dtype float16"),
    ("scales", torch.Tensor.int, "scales has dtype int32"),
    ("g_idx", torch.Tensor.float, "g_idx has dtype float32"),
    ("bias", torch.Tensor.int, "bias has dtype int32"),
    ("scales", torch.Tensor.to_sparse, "scales has layout"),
    ("qweight", torch.Tensor.flatten, "qweight has shape .* 2 axes"),
    ("g_idx", lambda x: x[None], "g_idx has shape .* 1 axis"),
    ("qweight", lambda x: x.T, r"scales has shape .* qweight \(24, 10\)"),
    ("qweight", lambda x: x[:-1], r"g_idx has 80 entries, .* qweight \(9, 24\) has 72 inputs"),
    ("scales", lambda x: x[:-1], r"scales has shape \(2, 24\), .* group_size=32 it must be \(3, 24\)"),
    ("qzeros", lambda x: x[:-1], r"qzeros has shape \(2, 3\), .* must be \(3, 3\)"),
    ("qzeros", lambda x: x[:, :-1], "qzeros has shape .* bits=4"),
    ("bias", lambda x: x[:-1], r"bias has shape \(23,\)"),
    ("g_idx", poisoned(3), "g_idx is out of range: it puts input 5 in group 3"),
    ("g_idx", poisoned(-1), "g_idx is out of range: it puts input 5 in group -1"),
    ("scales", poisoned(torch.nan), r"scales holds nan at \[0, 5\]"),
    ("scales", poisoned(-torch.inf), "scales holds -inf"),
    ("bias", poisoned(torch.inf), "bias holds inf"),
    ("scales", lambda x: x.to("meta"), "scales is on device meta but qweight is on cpu"),
    ("g_idx", lambda x: x.to("meta"), "g_idx is on device meta"),
    ("qweight", lambda x: x.to("meta"), "qweight is on the meta device"),
    ("bits", lambda x: 8, "bits=8"),
    *(("bits", lambda x, bits=bits: bits, "bits is .* one of 2, 3, 4, 8") for bits in (5, 4.0, "4", None)),
    *(("group_size", lambda x, size=size: size, "group_size is") for size in (0, -2, 32.0, None, True)),
    *(("group_size", lambda x, size=size: size, f"group_size={size} it must be") for size in (-1, 16, 64)),
    ("format", lambda x: "marlin", "format is 'marlin'"),
]


@pytest.mark.parametrize(("name", "change", "message"), REFUSED, ids=[case[2][:30] for case in REFUSED])
def test_from_gptq_names_a_bad_argument(name, change, message):
    given = arguments(matrix(80, 24))
    with pytest.raises(TypeError if "a tensor" in message else ValueError, match=message):
        ww.QuantLinear.from_gptq(**given | {name: change(given[name])})
