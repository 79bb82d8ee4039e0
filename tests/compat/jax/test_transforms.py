"""Under JAX's transformations, each beside the same transformation of JAX's own attention."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from tests.compat.jax.cases import assert_matches, dtype_for, noise, operands, pair, with_gradients
from tests.manual import run_examples, section_of
from warpwave.compat.jax import _target, _xla, dot_product_attention

SMALL = {"queries": 12, "keys": 20}


@pytest.mark.parametrize("axes", [(0, 0, 0), (1, None, None), (None, 0, 1)], ids=str)
def test_vmap(axes, backend):
    inputs = operands(dtype_for(backend), 2, 2, **SMALL)
    inputs = [x[0] if axis is None else x for x, axis in zip(inputs, axes, strict=True)]
    assert_matches(*(jax.vmap(f, axes) for f in pair(backend, is_causal=True)), *inputs)


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("axis", [None, 0])
def test_a_gradient_for_each_example_with_a_bias_and_lengths(rows, axis):
    def each(f):
        def loss(bias, lengths, *qkv):
            return jnp.square(f(*qkv, bias, key_value_seq_lengths=lengths)).sum()

        lengths = np.int32([[20, 3], [7, 9], [1, 20]])
        return jax.vmap(jax.grad(loss), (axis, 0, 0, 0, 0))(bias, lengths, *operands(np.float32, 3, 2, **SMALL))

    bias = noise(4, *[3][: axis is not None], rows, 4, 12, 20)
    with jax.default_matmul_precision("highest"):
        got, want = map(each, pair("reference"))
    np.testing.assert_allclose(got, want, atol=2e-5 * abs(want).max())


def test_a_bias_is_trained_again_after_a_call_that_froze_it():
    """All these gradients go through one cached trace."""
    ours, theirs = pair("reference", scale=0.131)
    inputs = (*operands(np.float32, 1, **SMALL), noise(4, 12, 20))
    for trained in (3, 0):
        jax.eval_shape(jax.grad(lambda *x: ours(*x).sum(), trained), *inputs)

    def of_bias(f):
        return lambda bias: jax.checkpoint(f)(*inputs[:3], bias)

    assert_matches(of_bias(ours), of_bias(theirs), inputs[3])


def test_nested_vmap_over_packed_rows():
    ours, theirs = pair("reference")
    cuts = np.int32([[3, 8], [1, 11]])

    def packed(cut, *qkv):
        return ours(*qkv, query_seq_lengths=jnp.stack([cut, 12 - cut]), query_offsets=jnp.stack([0, cut]))

    def masked(cut, *qkv):
        return theirs(*qkv, mask=(jnp.arange(12) < cut) == (jnp.arange(12) < cut)[:, None])

    mapped = (lambda *x, f=f: jax.vmap(jax.vmap(f))(cuts, *x) for f in (packed, masked))
    assert_matches(*mapped, *operands(np.float32, 2, 2, queries=12, keys=12))


@pytest.mark.parametrize("split", [P("x"), P(None, None, "x")], ids=["batch", "heads"])
def test_shard_map_with_a_bias_that_the_shards_share(split, backend):
    """Over two devices on a CPU."""
    (ours, theirs), mesh, dtype = pair(backend), Mesh(jax.devices()[:2], "x"), dtype_for(backend)
    sharded = jax.shard_map(ours, mesh=mesh, in_specs=(split, split, split, P()), out_specs=split)
    assert_matches(sharded, theirs, *operands(dtype, 2, **SMALL), noise(4, 12, 20, dtype=dtype))


def test_scan_over_checkpointed_layers_that_share_their_lengths(backend):
    def stack(f):
        def layer(x, kv):
            return x + f(x, *kv, key_value_seq_lengths=np.int32([20, 9])), None

        return lambda q, k, v: jax.lax.scan(jax.checkpoint(layer), q[0], (k, v))[0]

    assert_matches(*map(stack, pair(backend, is_causal=True)), *operands(dtype_for(backend), 2, 2, **SMALL))


def test_two_calls_with_the_same_lengths_do_not_share_a_counter(backend, device):
    """XLA may merge their scheduling launches, whose tables are equal until a kernel takes tiles from one."""
    size = 2100 if device == "cuda" and backend != "reference" else 12
    options = {"query_seq_lengths": np.int32([size, size]), "is_causal": True}
    ours, inputs = pair(backend, **options)[0], operands(jnp.bfloat16, 2, queries=size, keys=size, heads=8)
    both = jax.jit(lambda q, k, v: (ours(q, k, v), ours(q, v, k)))(*inputs)
    np.testing.assert_array_equal(both[0], ours(*inputs))
    np.testing.assert_array_equal(both[1], ours(inputs[0], inputs[2], inputs[1]))


def test_no_rank_or_dtype_is_promoted_implicitly(backend):
    ours = pair(backend, is_causal=True, key_value_seq_lengths=np.int32([20, 9]))[0]
    inputs = operands(dtype_for(backend), 2, **SMALL)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        got = with_gradients(ours, *inputs)
    np.testing.assert_array_equal(got[0], ours(*inputs))


def test_forward_mode_raises():
    inputs = operands(np.float32, 1, **SMALL)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(dot_product_attention, inputs, inputs)


def test_the_default_serves_the_default_device_and_the_cpu():
    ours, theirs = pair(None)
    assert_matches(ours, theirs, *operands(jnp.bfloat16, 2))
    with jax.default_device(jax.devices("cpu")[0]):
        assert_matches(ours, theirs, *operands(jnp.bfloat16, 2))


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", [None, "portable"])
def test_a_compiled_step_has_no_callback_and_no_copy(implementation):
    ours = pair(implementation, is_causal=True)[0]
    inputs = operands(jnp.bfloat16, 2, queries=256, keys=256, kv_heads=4)
    step = jax.jit(lambda dout, *x: jax.vjp(ours, *x)[1](dout)).lower(inputs[0], *inputs).compile().as_text()
    targets = re.findall(r'custom_call_target="(.*?)"', step)
    assert len(targets) >= 3
    assert all(target.startswith("triton_kernel_call") for target in targets)
    assert not [line[:200] for line in step.splitlines() if re.search(r" (copy|fusion|transpose|conditional)\(", line)]


@pytest.mark.gpu
def test_the_custom_call_of_older_releases(monkeypatch):
    monkeypatch.setattr(_xla, "_has_typed_calls", lambda: False)
    ours, theirs = pair("portable", scale=0.111, is_causal=True, key_value_seq_lengths=np.int32([70, 50]))
    assert_matches(ours, theirs, *operands(np.float32, 2))
    assert "@triton_kernel_call(" in jax.jit(ours).lower(*operands(np.float32, 2)).as_text()


@pytest.mark.gpu
def test_a_launcher_that_loses_arguments_is_caught(monkeypatch):
    numbers = _xla._numbers
    monkeypatch.setattr(_xla, "_numbers", lambda operands: numbers((0, 0.0)))
    with pytest.raises(RuntimeError, match="trial kernel"):
        _xla.check.__wrapped__(_target.current())


def test_the_manuals_example_runs():
    names = run_examples(section_of("coming-from", "JAX"))
    assert names["dq"].any()
    assert names["packed"].any((2, 3)).sum(1).tolist() == [120, 64]


@pytest.mark.parametrize("split", [P("x"), P(None, None, "x"), P(None, "x")], ids=["batch", "heads", "rows"])
def test_explicitly_sharded_arrays_stay_on_their_devices(split, backend):
    devices, dtype = jax.devices()[:2], dtype_for(backend)
    mesh, seen = Mesh(devices, "x", axis_types=(jax.sharding.AxisType.Explicit,)), []
    ours, theirs = pair(backend, key_value_seq_lengths=np.int32([20, 7]))

    def sharded(*inputs):
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            out = ours(*jax.reshard(inputs[:3], split), inputs[3])
            seen.append(jax.typeof(out).sharding.spec)
            return jax.reshard(out, P())

    def placed(*inputs):
        return sharded(*jax.device_put(inputs, jax.NamedSharding(mesh, P())))

    assert_matches(placed, theirs, *operands(dtype, 2, **SMALL), noise(4, 4, 12, 20, dtype=dtype))
    assert any(seen[0]) == (split != P(None, "x")) or len(devices) == 1


def test_automatically_sharded_arrays_are_gathered():
    (ours, theirs), mesh = pair(None), Mesh(jax.devices()[:2], "x")

    def sharded(*inputs):
        return ours(*jax.lax.with_sharding_constraint(inputs, jax.NamedSharding(mesh, P("x"))))

    assert_matches(sharded, theirs, *operands(jnp.bfloat16, 2))
