import contextlib
import inspect

import pytest
import torch

from tests.compat.transformer_engine.cases import Case, assert_right, build
from tests.manual import run_examples, section_of
from warpwave.attn import api
from warpwave.compat.transformer_engine import DotProductAttention, _scores

pytestmark = pytest.mark.usefixtures("on_reference")


def test_the_parameters_are_in_the_order_of_release_2_21():
    assert " ".join(inspect.signature(DotProductAttention).parameters) == (
        "num_attention_heads kv_channels num_gqa_groups attention_dropout qkv_format attn_mask_type window_size "
        "bottom_right_diagonal softcap sequence_parallel tp_size get_rng_state_tracker tp_group layer_number "
        "attention_type cp_group cp_global_ranks cp_stream cp_comm_type softmax_scale softmax_type return_max_logit "
        "name"
    )
    assert " ".join(inspect.signature(DotProductAttention(1, 8).forward).parameters) == (
        "query_layer key_layer value_layer attention_mask qkv_format cu_seqlens_q cu_seqlens_kv cu_seqlens_q_padded "
        "cu_seqlens_kv_padded max_seqlen_q max_seqlen_kv attn_mask_type window_size bottom_right_diagonal softcap "
        "checkpoint_core_attention core_attention_bias_type core_attention_bias alibi_slopes fast_zero_fill "
        "inference_params pad_between_seqs fp8_output bf16_backward num_splits score_mod score_mod_bprop "
        "score_mod_tensors score_mod_bprop_tensors qkv_layer kv_layer qkv_interleave_dim thd_attention_policies "
        "thd_attention_policy_dispatch"
    )


def test_the_example_in_the_manual_runs():
    names = run_examples(section_of("coming-from", "Transformer Engine"))
    assert names["out"][:100].all(1).any()
    assert not names["out"][100:128].any()


@pytest.mark.parametrize("layout", ["sbhd", "bshd", "thd"])
def test_inputs_and_output_are_not_copied(layout, device, monkeypatch):
    seen, attend = [], api.attend
    monkeypatch.setattr(api, "attend", lambda *args: seen.extend([*args[:3], attend(*args)]) or seen[-1])
    module, qkv, call = build(Case(layout, "padding_causal", groups=4), device)
    packed = torch.stack(qkv, -2)
    out = module(qkv_layer=packed, qkv_interleave_dim=-2, **call)
    assert [x.data_ptr() for x in seen] == [x.data_ptr() for x in (*packed.unbind(-2), out)]
    seen.clear()
    out = module(*qkv, **call)
    assert [x.data_ptr() for x in seen] == [x.data_ptr() for x in (*qkv, out)]


@pytest.mark.parametrize("extra", ["_extra_state", "fused_attention._extra_state", None])
@pytest.mark.parametrize("payload", [0, 40])
def test_a_state_dict_of_the_original_loads_strictly(extra, payload):
    model = torch.nn.ModuleDict({"core_attention": DotProductAttention(4, 8, softmax_type="learnable")})
    state = {"core_attention.softmax_offset": torch.randn(4)}
    if extra:
        state[f"core_attention.{extra}"] = torch.ones(payload, dtype=torch.uint8)
    keys = list(state)
    model.load_state_dict(state)
    assert torch.equal(model.core_attention.softmax_offset.cpu(), state["core_attention.softmax_offset"])
    assert list(state) == keys
    with pytest.raises(RuntimeError, match="softmax_offset"):
        model.load_state_dict({})


@pytest.mark.parametrize("softmax_type", ["vanilla", "off-by-one", "learnable"])
def test_the_state_dict_has_the_keys_of_the_original(softmax_type):
    state = DotProductAttention(4, 8, softmax_type=softmax_type).state_dict()
    assert list(state) == ["softmax_offset"] * (softmax_type == "learnable") + ["_extra_state"]
    torch.testing.assert_close(state["_extra_state"], torch.empty(0, dtype=torch.uint8))


class Tracker:
    """A second stream of random numbers, as tensor-parallel training keeps."""

    def __init__(self, device):
        torch.empty(1, device=device)  # CUDA has no generators until it has started.
        self.generator = torch.default_generator if device == "cpu" else torch.cuda.default_generators[0]
        self.state = torch.Generator(device).manual_seed(5).get_state()

    @contextlib.contextmanager
    def fork(self):
        outer = self.generator.get_state()
        self.generator.set_state(self.state)
        yield
        self.state = self.generator.get_state()
        self.generator.set_state(outer)


@pytest.mark.parametrize("tracked", [False, True])
def test_checkpointing_saves_only_the_inputs_and_repeats_dropout(tracked, device):
    def step(recompute):
        torch.manual_seed(0)
        tracker = (lambda: Tracker(device)) if tracked else None
        module, qkv, call = build(Case(), device, attention_dropout=0.5, get_rng_state_tracker=tracker)
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
            out = module(*qkv, **call, checkpoint_core_attention=recompute)
        assert (sum(saved) == sum(x.numel() for x in qkv)) == recompute
        return out, torch.autograd.grad(out.square().sum(), qkv)

    torch.testing.assert_close(step(True), step(False))


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_dropout_draws_on_the_tracker_unless_sequence_parallel(sequence_parallel, device):
    _, qkv, _ = build(Case(), device)
    tracker = Tracker(device)
    module = DotProductAttention(
        4, 64, 2, 0.5, sequence_parallel=sequence_parallel, get_rng_state_tracker=lambda: tracker
    )
    outer, inner = tracker.generator.get_state(), tracker.state
    assert not torch.equal(module(*qkv), module(*qkv))
    assert torch.equal(tracker.state, inner) == sequence_parallel
    assert torch.equal(tracker.generator.get_state(), outer) != sequence_parallel
    assert torch.equal(module.eval()(*qkv), DotProductAttention(4, 64, 2)(*qkv))


def test_default_slopes_first_made_for_inference_serve_training(device):
    _scores._kept.cache_clear()
    case = Case(bias_type="alibi", softmax_type="off-by-one")
    module, qkv, call = build(case, device)
    with torch.inference_mode():
        module(*qkv, **call)
    assert_right(case, device)


def test_autocast_is_followed(device):
    module, qkv, call = build(Case(), device)
    with torch.autocast(device, torch.bfloat16):
        out = module(*qkv, **call)
    torch.testing.assert_close(out, module(*(x.bfloat16() for x in qkv), **call))


def test_the_variable_that_asks_for_determinism_is_followed(device, monkeypatch):
    asked, attend = [], api.attend
    monkeypatch.setattr(api, "attend", lambda *args: asked.append(args[5].deterministic) or attend(*args))
    for allowed in "10":
        monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", allowed)
        module, qkv, call = build(Case(), device)
        module(*qkv, **call)
    assert asked == [False, True]


@pytest.mark.parametrize(
    "case",
    [
        Case("thd", "padding_causal", (5, 9), (7, 3), gap=2, softmax_type="learnable"),
        Case("bshd", "padding", (5, 9), (7, 3), by_mask=True, bias_type="alibi", softmax_type="off-by-one"),
        Case("sbhd", "arbitrary", window=(3, 2), bias_type="pre_scale_bias", softcap=2.0, in_forward=True),
    ],
    ids=lambda case: case.layout,
)
@pytest.mark.parametrize("recompute", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_compiles_as_one_graph(case, recompute, device):
    def compiled(module):
        whole = torch.compile(module, fullgraph=True, backend="aot_eager")
        return lambda *qkv, **call: whole(*qkv, **call, checkpoint_core_attention=recompute)

    torch._dynamo.reset()
    assert_right(case, device, wrap=compiled)


INTS = torch.tensor([0, 5, 10], dtype=torch.int32)
HIDDEN = torch.zeros(2, 1, 1, 5, dtype=torch.bool)


@pytest.mark.parametrize(
    ("error", "name", "value"),
    [
        (NotImplementedError, "return_max_logit", True),
        (ValueError, "qkv_format", "bhsd"),
        (ValueError, "attn_mask_type", "full"),
        (ValueError, "attention_type", "mixed"),
        (ValueError, "softmax_type", "sparse"),
        (ValueError, "num_gqa_groups", 3),
        (ValueError, "tp_size", 3),
        (ValueError, "attention_dropout", 1.0),
        (ValueError, "window_size", (-2, 0)),
        (ValueError, "window_size", 8),
    ],
)
def test_the_constructor_names_what_it_refuses(error, name, value):
    with pytest.raises(error, match=name):
        DotProductAttention(4, 8, **{name: value})


@pytest.mark.parametrize(
    ("error", "name", "value", "others"),
    [
        *((NotImplementedError, name, print, {}) for name in ("score_mod", "score_mod_bprop", "inference_params")),
        *((NotImplementedError, name, {}, {}) for name in ("score_mod_tensors", "score_mod_bprop_tensors")),
        (NotImplementedError, "thd_attention_policies", [{}], {}),
        (NotImplementedError, "thd_attention_policy_dispatch", "grouped", {}),
        (NotImplementedError, "fp8_output", True, {}),
        (NotImplementedError, "num_splits", 4, {}),
        (ValueError, "qkv_format", "bhsd", {}),
        (ValueError, "softcap", -1.0, {}),
        (ValueError, "cu_seqlens_q", INTS, {}),
        (ValueError, "cu_seqlens_kv_padded", INTS, {}),
        (ValueError, "max_seqlen_q", 4, {}),
        (ValueError, "max_seqlen_kv", 4, {}),
        (ValueError, "attn_mask_type", "padding", {}),
        (ValueError, "attn_mask_type", "arbitrary", {}),
        (ValueError, "attention_mask", HIDDEN, {"attn_mask_type": "no_mask"}),
        (ValueError, "attention_mask", HIDDEN.float(), {"attn_mask_type": "arbitrary"}),
        (ValueError, "attention_mask", HIDDEN[:, 0, 0], {"attn_mask_type": "padding"}),
        (ValueError, "attention_mask", (HIDDEN, HIDDEN[..., :4]), {"attn_mask_type": "padding"}),
        (ValueError, "core_attention_bias", torch.zeros(5, 5), {}),
        (ValueError, "core_attention_bias_type", "post_scale_bias", {}),
        (ValueError, "core_attention_bias_type", "relative", {}),
        (ValueError, "alibi_slopes", torch.ones(4), {}),
        (ValueError, "kv_layer", torch.zeros(5, 2, 2, 4, 8), {}),
        (ValueError, "value_layer", torch.zeros(5, 2, 4, 16), {}),
        (ValueError, "value_layer", None, {}),
    ],
)
def test_forward_names_what_it_refuses(error, name, value, others):
    given = dict.fromkeys(("query_layer", "key_layer", "value_layer"), torch.zeros(5, 2, 4, 8))
    with pytest.raises(error, match=name):
        DotProductAttention(4, 8)(**given | others | {name: value})


def test_groups_give_the_sizes_of_parallelism(monkeypatch):
    monkeypatch.setattr(torch.distributed, "get_world_size", len)
    module = DotProductAttention(8, 8, tp_group="ab", cp_group="a")
    assert module.num_gqa_groups_per_partition == 4
    with pytest.raises(NotImplementedError, match="cp_group"):
        DotProductAttention(8, 8, cp_group="ab")
    with pytest.raises(NotImplementedError, match="cp_group"):
        module.set_context_parallel_group(["a", "ab"], [0, 1], None)
