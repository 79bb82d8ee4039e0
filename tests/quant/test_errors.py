"""Bad input, and what a backend declines."""

import pytest
import torch

from tests.quant.layers import assert_accurate, random_layer
from warpwave.quant.plan import make_plan
from warpwave.quant.problem import Problem
from warpwave.runtime import versions
from warpwave.runtime.target import Target

H100 = Target("nvidia", "sm90", "H100", units=132, triton=versions.OLDEST)
DECLINED = [
    ((128, 32), {}, "float32", "not float32"),
    ((128, 32), {"bits": 8}, "float16", "4 bits, not 8"),
    ((128, 32), {"group_size": 16}, "float16", "groups of 32, 64 or a multiple of 128 inputs, not 16"),
    ((192, 32), {"group_size": 96}, "float16", "not 96"),
    ((500, 32), {"order": "uneven"}, "float16", "groups of one size"),
    ((100, 32), {}, "float16", "multiples of 8 inputs and outputs, not 100 and 32"),
    ((128, 30), {}, "float16", "not 128 and 30"),
]


@pytest.mark.parametrize(("sizes", "options", "dtype", "reason"), DECLINED)
def test_what_hopper_declines_is_planned_for_portable(sizes, options, dtype, reason):
    problem = Problem(random_layer(*sizes, **options).layer.packing, 1, dtype)
    plan = make_plan(problem, H100, None, None)
    assert plan.backend == "portable"
    assert reason in plan.declined["hopper"]
    with pytest.raises(NotImplementedError, match=reason):
        make_plan(problem, H100, "hopper", None)


@pytest.mark.parametrize("group_size", [32, 64, 128, 384, -1])
def test_hopper_takes_the_usual_layers(group_size):
    problem = Problem(random_layer(776, 8, group_size=group_size, order="shuffled").layer.packing, 1, "bfloat16", True)
    assert make_plan(problem, H100, None, None).backend == "hopper"


@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
@pytest.mark.parametrize(("sizes", "options", "dtype", "reason"), DECLINED)
def test_hopper_raises_when_it_is_forced(where, device, sizes, options, dtype, reason):
    layer = random_layer(*sizes, **options, **where).layer
    with pytest.raises(NotImplementedError, match=reason):
        layer(torch.ones(1, sizes[0], dtype=getattr(torch, dtype), device=device))


def test_the_environment_sets_the_backend_at_each_call(device, launched, monkeypatch):
    made, x = random_layer(128, 16, device=device), torch.randn(1, 128, dtype=torch.float16, device=device)
    for name, kernels in (("reference", 0), ("portable", 1), ("reference", 1)):
        monkeypatch.setenv("WARPWAVE_BACKEND", name)
        assert_accurate(made.layer(x), x, made.weights)
        assert len(launched) == kernels


@pytest.mark.parametrize(
    ("shape", "dtype", "message"),
    [
        ((2, 255), torch.float16, r"\(2, 255\).*256 inputs"),
        ((0, 48), torch.float16, "256 inputs"),
        ((), torch.float16, "256 inputs"),
        ((2, 256), torch.float64, "float64"),
        ((2, 256), torch.int32, "int32"),
    ],
)
def test_a_wrong_x_is_named(made, device, shape, dtype, message):
    with pytest.raises(ValueError, match=message):
        made.layer(torch.ones(shape, dtype=dtype, device=device))


def test_x_must_be_a_tensor_on_the_device_of_the_weights(made, device):
    with pytest.raises(TypeError, match="not list"):
        made.layer([1.0] * 256)
    with pytest.raises(ValueError, match="x is on device"):
        made.layer(torch.ones(1, 256, dtype=torch.float16, device="meta" if device == "cpu" else "cpu"))


def test_a_bias_of_another_size_is_refused_after_a_good_call(made, device):
    x = torch.ones(1, 256, dtype=torch.float16, device=device)
    made.layer(x)
    made.layer.bias = torch.nn.Parameter(made.bias[:40], requires_grad=False)
    with pytest.raises(ValueError, match="48 floats"):
        made.layer(x)


def test_packed_weights_that_were_cast_are_refused_after_a_good_call(where, device):
    layer, x = random_layer(256, 48, **where).layer, torch.ones(1, 256, dtype=torch.float16, device=device)
    layer(x)
    with pytest.raises(ValueError, match="must stay int32"):
        layer.type(torch.float32)(x)


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="'cutlass'"):
        random_layer(128, 16, backend="cutlass")
