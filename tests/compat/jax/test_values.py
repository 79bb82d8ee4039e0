"""Beside `jax.nn.dot_product_attention`."""

import inspect
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.compat.jax.cases import assert_matches, dtype_for, noise, operands, pair, with_gradients
from warpwave.attn import tuning
from warpwave.compat.jax import _execute, _reference, dot_product_attention

LENGTHS = {"query_seq_lengths": np.int32([40, 13]), "key_value_seq_lengths": np.int32([55, 70])}
OPTIONS = {
    "plain": {},
    "causal": {"is_causal": True, "scale": 0.2},
    "window": {"local_window_size": (9, 3)},
    "lengths": {"is_causal": True, **LENGTHS},
    "mask": {"mask": (noise(5, 2, 1, 40, 70) > 0) | (np.arange(70) == 3)},
}


def test_the_signature_begins_as_jaxs_does():
    ours, theirs = (
        [(x.name, x.kind, x.default) for x in inspect.signature(f).parameters.values()]
        for f in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize("case", OPTIONS)
def test_outputs_and_gradients(case, backend):
    assert_matches(*pair(backend, **OPTIONS[case]), *operands(dtype_for(backend), 2))


@pytest.mark.parametrize("shape", [(2, 4, 40, 70), (4, 1, 70)], ids=["whole", "broadcast"])
def test_a_bias_gets_its_gradient(shape, backend):
    dtype = dtype_for(backend)
    assert_matches(*pair(backend), *operands(dtype, 2), noise(4, *shape, dtype=dtype))


@pytest.mark.parametrize("lowest", [-1e9, -0.7 * np.finfo(np.float32).max, np.finfo(np.float32).min, -np.inf], ids=str)
def test_a_bias_may_stand_for_a_mask(lowest, backend):
    bias = np.where(OPTIONS["mask"]["mask"], 0, lowest).astype(np.float32)
    assert_matches(*pair(backend, bias=bias), *operands(dtype_for(backend), 2))


def test_bfloat16_with_no_batch_axis(backend):
    assert_matches(*pair(backend, is_causal=True), *operands(jnp.bfloat16))


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [72, 128])
def test_long_sequences(backend, dim):
    inputs = operands(jnp.bfloat16, 3, queries=1100, keys=1100, heads=8, kv_heads=8, dim=dim)
    assert_matches(*pair(backend, is_causal=True), *inputs)


@pytest.mark.parametrize("seed", range(12))
def test_random_calls(seed):
    """Some row always has two keys. With one, dq is 0, and so is the allowance for its rounding."""
    draw = random.Random(seed)
    batch, queries = draw.randint(1, 3), draw.randint(3, 9)
    keys = queries + draw.randint(0, 9)
    options = {
        "is_causal": draw.random() < 0.5,
        "scale": draw.choice([None, 0.0, -0.3, np.float32(0.5), jnp.float32(0.1)]),
        "local_window_size": draw.choice([None, (1, 0), 2, (3, 1), (1, 4)]),
        "query_seq_lengths": draw.choice([None, np.int32([queries + 2, -1, 2][:batch])]),
        "key_value_seq_lengths": draw.choice([None, np.int32([draw.randint(queries, keys + 2) for _ in range(batch)])]),
    }
    inputs = operands(
        np.float32, batch, queries=queries, keys=keys, kv_heads=draw.choice([1, 2, 4]), dim=draw.randint(1, 9)
    )
    assert_matches(*pair("reference", **options), *inputs)


def test_the_reference_takes_rows_in_blocks_that_need_not_divide_them(monkeypatch):
    monkeypatch.setattr(_reference, "SCORES_AT_ONCE", 7 * 2 * 4 * 70)
    ours, theirs = pair("reference", scale=0.117, **OPTIONS["mask"])
    assert_matches(ours, theirs, *operands(np.float32, 2), noise(4, 40, 70))
    assert "f32[2,4,7,70]" in str(jax.make_jaxpr(ours)(*operands(np.float32, 2)))


def test_a_traced_scale_gets_its_gradient():
    ours, theirs = (lambda q, k, v, scale, f=f: f(q, k, v, scale=scale) for f in pair("reference"))
    assert_matches(ours, theirs, *operands(np.float32, 2), np.float32(0.1))


def test_the_residual_is_jaxs_and_passes_no_gradient(backend):
    ours, theirs = pair(backend, return_residual=True)
    inputs = operands(dtype_for(backend), 2)
    (got, *grads), (want, *_) = (with_gradients(lambda *x, f=f: f(*x)[1], *inputs) for f in (ours, theirs))
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    np.testing.assert_allclose(np.float32(got), np.float32(want), rtol=2**-7 if backend == "hopper" else 1e-3)
    assert not any(x.any() for x in grads)


def test_padding_may_hold_nan_and_a_row_with_no_key_is_zero(backend):
    lengths = {"query_seq_lengths": np.int32([40, 13]), "key_value_seq_lengths": np.int32([0, 30])}
    ours, inputs = pair(backend, is_causal=True, **lengths)[0], operands(dtype_for(backend), 2)
    want = with_gradients(ours, *inputs)
    inputs[0][1, 13:] = inputs[1][0] = inputs[2][0] = inputs[1][1, 30:] = inputs[2][1, 30:] = np.nan
    for got, clean in zip(with_gradients(ours, *inputs), want, strict=True):
        np.testing.assert_array_equal(got, clean)
        assert got[1, :13].any()
        assert not (got[0].any() or got[1, 30:].any())


def test_packed_rows_equal_their_segments_run_apart(backend):
    segments = [[(0, 10, 3, 20), (15, 25, 30, 40)], [(5, 30, 0, 66), (-1, -1, -1, -1)]]
    q_starts, q_lengths, kv_starts, kv_lengths = np.int32(segments).transpose(2, 0, 1)
    ours, theirs = pair(backend, is_causal=True)
    options = {"query_seq_lengths": q_lengths, "key_value_seq_lengths": kv_lengths, "key_value_offsets": kv_starts}
    options["query_offsets"] = np.pad(q_starts, [(0, 0), (0, 1)], constant_values=-1)

    def apart(q, k, v):
        out = jnp.zeros_like(q)
        for row, own in enumerate(segments):
            for start, length, kv_start, kv_length in (x for x in own if x[0] >= 0):
                rows, keys = slice(start, start + length), slice(kv_start, kv_start + kv_length)
                out = out.at[row, rows].set(theirs(q[row, rows], k[row, keys], v[row, keys]))
        return out

    assert_matches(lambda *x: ours(*x, **options), apart, *operands(dtype_for(backend), 2))


def test_self_attention_needs_only_the_queries_segments():
    ours, theirs = pair("reference")
    document = np.arange(9) >= 4
    assert_matches(
        lambda *x: ours(*x, query_seq_lengths=np.int32([4, 5]), query_offsets=np.int32([0, 4])),
        lambda *x: theirs(*x, mask=document == document[:, None]),
        *operands(np.float32, queries=9, keys=9),
    )


def test_xlas_deterministic_flag_takes_the_ordered_backward(backend, monkeypatch):
    plans, plan = [], _execute._plan
    monkeypatch.setattr(_execute, "_plan", lambda *args: plans.append(args[1]) or plan(*args))
    with monkeypatch.context() as inside:
        ours, theirs = pair(backend)

        def flagged(*inputs):
            inside.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
            out = ours(*inputs)
            inside.undo()
            return out

        dtype = dtype_for(backend)
        assert_matches(flagged, theirs, *operands(dtype, 2), noise(4, 4, 1, 70, dtype=dtype))
    assert plans
    assert all(problem.options.deterministic and not problem.summed_gradients() for problem in plans)


def test_dk_and_dv_in_launches_of_their_own(monkeypatch):
    """As on some AMD cards. The scale keeps this call out of JAX's cache."""
    apart = tuning.Tiles(32, 32, 4, 1, apart=True)
    monkeypatch.setattr(_execute, "tuned_tiles", lambda *_: {"dkdv": apart})
    assert_matches(*pair("portable", scale=0.123, **LENGTHS), *operands(np.float32, 2))


@pytest.mark.parametrize("sizes", [{"queries": 0}, {"keys": 0}], ids=str)
def test_empty_inputs(sizes, backend):
    inputs = operands(dtype_for(backend), 2, **sizes)
    out, *grads = with_gradients(pair(backend)[0], *inputs)
    assert [x.shape for x in (out, *grads)] == [x.shape for x in (inputs[0], *inputs)]
    assert not any(x.any() for x in (out, *grads))


def test_xla_is_jaxs_own_and_cudnn_is_a_fused_kernel_or_an_error(device):
    inputs, nothing = operands(jnp.bfloat16, 2), np.zeros((1, 1), bool)
    assert dot_product_attention(*inputs, mask=nothing, implementation="xla").any()  # The mean of v.
    if device == "cuda":
        assert_matches(*pair("cudnn"), *inputs)
    else:
        with pytest.raises(NotImplementedError, match="asks for a fused kernel"):
            dot_product_attention(*inputs, implementation="cudnn")


SEGMENTS = {"query_seq_lengths": np.int32([[4], [4]]), "query_offsets": np.int32([[0], [0]])}


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"implementation": "flash"}, ValueError, "implementation is 'flash'"),
        ({"mask": np.ones((40, 70), np.float32)}, ValueError, "mask has dtype float32"),
        ({"bias": np.ones((3, 70), np.float32)}, ValueError, "bias has shape"),
        ({"query_seq_lengths": np.int32([1])}, ValueError, "query_seq_lengths has shape"),
        ({"key_value_seq_lengths": np.float32([1, 1])}, ValueError, "key_value_seq_lengths has dtype"),
        ({"local_window_size": (-1, 0)}, ValueError, "local_window_size"),
        ({"scale": np.ones(4)}, ValueError, "scale has shape"),
        ({"scale": np.nan}, ValueError, "scale is nan"),
        ({"value": noise(0, 2, 70, 2, 64, dtype=np.float16)}, ValueError, "dtypes"),
        ({"key": noise(0, 1, 70, 2, 64)}, ValueError, "same batch size"),
        ({"query": noise(0, 1, 2, 40, 4, 64)}, ValueError, "jax.vmap"),
        (SEGMENTS, ValueError, "both key_value_seq_lengths and key_value_offsets"),
        (SEGMENTS | {"query_offsets": np.int32([0, 0])}, ValueError, "query_offsets"),
        (SEGMENTS | {"mask": np.ones(70, bool)}, NotImplementedError, "no bias or mask"),
        (SEGMENTS | {"implementation": "xla"}, NotImplementedError, "no offsets"),
    ],
)
def test_bad_input_is_named(options, error, words):
    with pytest.raises(error, match=words):
        dot_product_attention(**dict(zip(("query", "key", "value"), operands(np.float32, 2), strict=True)) | options)
