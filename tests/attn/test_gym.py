"""The masks and score functions of attn-gym run unchanged, and match FlexAttention."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import warpwave as ww
from tests.attn.oracle import NAMES, assert_within_contract, random_qkv, with_gradients
from tests.attn.variants import thinned

masks = pytest.importorskip("attn_gym.masks")
mods = pytest.importorskip("attn_gym.mods")

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

BATCH, HEADS, LENGTH = 2, 2, 144
OFFSETS = [0, 20, 21, 90, LENGTH]


def ints(values, device):
    return torch.tensor(values, device=device)


def drawn(device, high, *shape):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(high)).to(device)


def tree(device):
    return masks.build_tree_ancestor_matrix([-1, *(node // 3 for node in range(LENGTH - 1))], device)


def graph(device):
    return drawn(device, 30, BATCH, LENGTH, LENGTH) == 0


# By the name that attn-gym exports, then any variant. Each takes the device.
MASKS = {
    "causal_mask": lambda f, on: f,
    "batchify_mask_mod": lambda f, on: f(masks.causal_mask, 50),
    "generate_block_diffusion_mask": lambda f, on: f(LENGTH // 2, 8),
    "generate_dilated_sliding_window": lambda f, on: f(30, 4),
    "generate_doc_mask_mod": lambda f, on: f(masks.generate_prefix_lm_mask(5), ints(OFFSETS, on)),
    "generate_packed_causal_doc_mask_mod": lambda f, on: f(ints(OFFSETS, on)),
    "generate_vision_cross_attention_mask_mod": lambda f, on: f(ints([[0, 40], [40, 130], [35, 100]], on), LENGTH // 3),
    "generate_global_sliding_window": lambda f, on: f(9, drawn(on, 20, LENGTH) == 0),
    "generate_jetspec_training_mask_mod": lambda f, on: f(20, 16),
    "generate_jetspec_tree_causal_mask_mod": lambda f, on: f(10, tree(on)),
    "generate_natten": lambda f, on: f(12, 12, 5, 3),
    "generate_tiled_natten": lambda f, on: f(12, 12, 5, 3, 4, 4),
    "generate_morton_natten": lambda f, on: f(16, 16, 5, 3),
    "generate_prefix_lm_mask": lambda f, on: f(70),
    "generate_shared_prefix_mask_mod": lambda f, on: f(ints(OFFSETS, on), ints([0, 0, 2, 0], on)),
    "generate_sliding_window": lambda f, on: f(33),
    "generate_sta_mask_mod_2d": lambda f, on: f((8, 16), (4, 12), (2, 4), 10),
    "generate_sta_mask_mod_3d": lambda f, on: f((4, 4, 8), (2, 4, 6), (2, 2, 2), 10),
    "generate_spatial_head_mask_mod": lambda f, on: f(6, 6, 23, 1, True, 8),
    "generate_temporal_head_mask_mod": lambda f, on: f(6, 6, 23, 2),
    "generate_vsa_mask_mod": lambda f, on: f(drawn(on, 9, BATCH, HEADS, 9, 3), 16),
    "generate_vsa_mask_mod, ragged": lambda f, on: f(drawn(on, 9, BATCH, HEADS, 9, 3), 16, 1 + drawn(on, 16, 9)),
}
# These also take tensors to learn, of the shapes given.
MODS = {
    "generate_alibi_bias": (lambda f, on: f(HEADS), ()),
    "generate_activation_score_mod": (lambda f, on: f(), ()),
    "generate_activation_score_mod, relu": (lambda f, on: f(torch.relu), ()),
    "generate_tanh_softcap": (lambda f, on: f(2), ()),
    "generate_tanh_softcap, approximate": (lambda f, on: f(2, approx=True), ()),
    "generate_sandwich_bias": (lambda f, on: f(HEADS, LENGTH, 16, on), ()),
    "generate_graphormer_spatial_bias": (
        lambda f, on, bias: f(bias, mods.shortest_path_distances(graph(on), 4)),
        [(HEADS, 6)],
    ),
    "generate_graphormer_edge_bias": (
        lambda f, on, bias: f(bias, *mods.shortest_path_edge_types(graph(on), drawn(on, 5, BATCH, LENGTH, LENGTH), 3)),
        [(HEADS, 3, 5)],
    ),
    "generate_mla_rope_score_mod": (
        lambda f, on, q_rope, k_rope: f(q_rope, k_rope, HEADS, 0.25),
        [(BATCH, HEADS, LENGTH, 4), (BATCH, 1, LENGTH, 4)],
    ),
}


def by_flex(q, k, v, mask=None, score_mod=None):
    """FlexAttention has no backward on a CPU. So its forward checks its own steps, taken here under autograd."""
    axes = torch.meshgrid(*map(torch.arange, (BATCH, HEADS, LENGTH, LENGTH)), indexing="ij")
    positions = [x.flatten() for x in axes]
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if score_mod is not None:
        scores = torch.vmap(score_mod)(scores.flatten(), *positions).view_as(scores).to(q.dtype)
    seen = torch.ones_like(scores, dtype=torch.bool) if mask is None else torch.vmap(mask)(*positions).view_as(scores)
    blind = ~seen.any(-1, keepdim=True)
    scores = scores.masked_fill(~seen & ~blind, -torch.inf)
    return scores.softmax(-1).masked_fill(blind, 0) @ v, scores.logsumexp(-1).masked_fill(blind[..., 0], -torch.inf)


def assert_matches_flex(options, shapes, backend, device):
    """`options(device, *learned)` gives the mask or the score_mod."""
    dtype = torch.float16 if backend == "hopper" else torch.float32
    q, k, v = random_qkv("cpu", batch=BATCH, q_len=LENGTH, dims=(16, 16), dtype=dtype, layout="bhsd")
    dout, learned = torch.randn_like(q), [torch.randn(shape) for shape in shapes]

    def ours(q, k, v, *learned):
        return ww.attention(q, k, v, layout="bhsd", return_lse=True, backend=backend, **options(device, *learned))

    def theirs(q, k, v, *learned):
        return by_flex(q, k, v, **options("cpu", *learned))

    got = with_gradients(ours, *(x.to(device) for x in (q, k, v, dout)), learned=[x.to(device) for x in learned])
    exact = with_gradients(theirs, *(x.double() for x in (q, k, v, dout)), learned=[x.double() for x in learned])
    in_dtype = with_gradients(theirs, q, k, v, dout, learned=learned)
    for results in zip((*NAMES, *map(str, shapes)), (x.cpu() for x in got), exact, in_dtype, strict=True):
        assert_within_contract(*results, dtype)

    given = options("cpu", *learned)
    blocks = create_block_mask(given["mask"], BATCH, HEADS, LENGTH, LENGTH, "cpu") if "mask" in given else None
    with torch.compiler.set_stance("force_eager"):
        flex = flex_attention(q.float(), k.float(), v.float(), given.get("score_mod"), blocks)
    torch.testing.assert_close(flex, exact[0].float())


@thinned("name", MASKS, gpu=["generate_doc_mask_mod", "generate_natten"], interpreter=["generate_natten"])
def test_mask(name, backend, device):
    exported = getattr(masks, name.split(",")[0])
    assert_matches_flex(lambda on: {"mask": MASKS[name](exported, on)}, (), backend, device)


@thinned("name", MODS, gpu=["generate_graphormer_spatial_bias"], interpreter=[])
def test_score_mod(name, backend, device):
    exported, (make, shapes) = getattr(mods, name.split(",")[0]), MODS[name]
    assert_matches_flex(lambda on, *learned: {"score_mod": make(exported, on, *learned)}, shapes, backend, device)


def test_none_is_left_out():
    exported = {name for name in (*dir(masks), *dir(mods)) if name.startswith("generate_")}
    assert exported <= {*MASKS, *MODS}
