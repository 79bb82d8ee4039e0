"""A traced function means what the function itself does on tensors, with and without `torch.compile`."""

import enum
import functools
import math
import random
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks
from torch.utils.checkpoint import checkpoint

import warpwave as ww
from tests.attn.oracle import Capturing, assert_right, random_qkv
from tests.attn.variants import thinned
from warpwave.attn.execute import array
from warpwave.attn.mods.evaluate import Evaluation
from warpwave.attn.mods.functions import LOWERINGS
from warpwave.attn.mods.graph import Mod
from warpwave.attn.mods.program import compose
from warpwave.attn.mods.tape import Tape
from warpwave.attn.mods.trace import trace_mask, trace_score
from warpwave.attn.variant import Variant

SIZES = (2, 3, 7, 9)
# Every kink and tie, and sizes at which exp overflows or a difference cancels.
SCORES = [0.0, 0.5, -0.5, 1.0, -1.0, 1.5, -1.5, 2.0, 2.5, -2.5, 0.3, -0.7, 1e-6, -1e-6, 21.0, -30.0, 100.0, -100.0, 3.7]


def captured(device="cpu"):
    """What the expressions below may name, beside the arguments s, b, h, i and j."""
    draw = torch.Generator().manual_seed(0)
    embedding = torch.nn.Embedding.from_pretrained(torch.randn(40, 3, generator=draw), freeze=False).to(device)
    tensors = {
        "slopes": torch.randn(3, generator=draw),
        "table": torch.randn(3, 40, generator=draw),
        "gain": torch.tensor(1.5),
        "single": torch.tensor([[0.25]]),
        "short": torch.randn(3, 4, generator=draw),
        "ids": torch.randint(-5, 6, (2, 40), generator=draw, dtype=torch.int32),
        "pairs": torch.randint(0, 9, (40, 2), generator=draw),
        "flags": torch.rand(40, generator=draw) < 0.5,
    }
    tensors = {name: x.to(device) for name, x in tensors.items()}
    tensors = {name: torch.nn.Parameter(x) if x.is_floating_point() else x for name, x in tensors.items()}
    return {"torch": torch, "F": F, "np": np, "math": math, "embedding": embedding, **tensors}


def function(source, names, arguments="s, b, h, i, j"):
    """Statements are parted by ";", and the last is the result."""
    *steps, result = source.split("; ")
    scope = dict(names)
    exec(f"def mod({arguments}): {'; '.join([*steps, f'return {result}'])}", scope)
    return scope["mod"]


def grid():
    positions = torch.meshgrid(*map(torch.arange, SIZES), indexing="ij")
    return torch.tensor(SCORES).repeat(20)[: math.prod(SIZES)].view(SIZES), *(x.contiguous() for x in positions)


def evaluated(mod):
    """The values over the grid, their slope, and the gradient of their sum by each tensor that wants one."""
    wanted = tuple(slot for slot, x in enumerate(mod.tensors) if x.requires_grad)
    names = " ".join(["score_mod"] * len(mod.tensors))
    variant = Variant(names, score_mod=mod.text, score_ints=mod.ints, score_floats=mod.floats, gradients=wanted)
    program, tensors = compose(variant, [array(x) for x in mod.tensors]), [x.detach() for x in mod.tensors]
    arguments = dict(zip(("score", "b", "h", "q_idx", "kv_idx"), grid(), strict=True))
    at, sums = Evaluation(program, tensors, arguments), {slot: torch.zeros(tensors[slot].shape) for slot in wanted}
    at.add_gradients(torch.ones(SIZES), sums)
    values = arguments["score"] if program.score is None else at[program.score]
    slope = torch.ones(()) if program.slope is None else at[program.slope]
    return values.expand(SIZES), slope.expand(SIZES), {mod.tensors[slot]: total for slot, total in sums.items()}


def assert_means_the_same(source, directly=None):
    """`directly` is the same for whole grids, where `source` only makes sense for one position."""
    names = captured()
    values, slope, by_tensor = evaluated(trace_score(function(source, names)))
    score, *positions = grid()
    score.requires_grad_()
    expected = torch.as_tensor(function(directly or source, names)(score.clone(), *positions)).float().expand(SIZES)
    close = functools.partial(torch.testing.assert_close, equal_nan=True, msg=lambda text: f"{source}\n{text}")
    close(values, expected.detach(), rtol=2e-5, atol=1e-7 if "gelu" not in source else 1e-6)
    leaves = [score, *(x for x in (*names.values(), names["embedding"].weight) if getattr(x, "requires_grad", False))]
    found = torch.autograd.grad(expected.sum() + 0 * score.sum(), leaves, materialize_grads=True)
    defined = expected.isfinite() & found[0].isfinite()
    close(slope[defined], found[0][defined], rtol=2e-5, atol=2e-6)
    total = sum(((x * gradient).sum() for x, gradient in by_tensor.items()), score.sum())
    close(torch.autograd.grad(total, leaves[1:], materialize_grads=True), found[1:], rtol=1e-4, atol=1e-4)


UNARY = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan sinh cosh tanh erf sigmoid relu reciprocal square"
UNARY += " neg negative positive abs absolute floor ceil round trunc fix sign sgn isnan isinf isfinite logical_not"
BINARY = "add sub subtract mul multiply div divide true_divide remainder fmod minimum maximum min max"
BINARY += " lt le gt ge eq ne less less_equal greater greater_equal not_equal logical_and logical_or logical_xor"
ON_INTS = "floor_divide bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"
OPERATORS = "+ - * / // % ** & | ^ << >> < <= > >= == !="
OPERATIONS = [
    *(f"torch.{name}({x})" for name in UNARY.split() for x in ("s", "i - 3")),
    *(f"s.{name}()" for name in (*UNARY.split(), "frac", "clone", "detach", "contiguous", "squeeze")),
    *(
        f"torch.{name}({x})"
        for name in BINARY.split()
        for x in ("s, j - 4.5", "i - 4, 2 * j - 7", "i + gain, s + 0.137")
    ),
    *(f"torch.{name}(s, j / 2)" for name in ("minimum", "maximum")),
    *(f"(i - 4).{name}(j + 1)" for name in (*BINARY.split(), *ON_INTS.split())),
    *(
        f"{x} {op} {y}"
        for op in OPERATORS.split()
        for x, y in (("(i - 4)", "3"), ("5", "(j + 1)"), ("(-i)", "(h + 1)"))
    ),
    *(f"pairs[0, 0] {op} (j + 1)" for op in OPERATORS.split()),
    *(f"x = {'s' if op in '/**' else 'i - 4'}; y = x; x {op}= h + 1; y" for op in OPERATORS.split()[:12]),
    *(f"s ** {n}" for n in (0, 1, 2, 3, 4, 5, -1, -2, 2.0, 0.5, -0.5, 1.7, "h", "gain")),
    *(f"(i - 3) ** {n}" for n in (0, 1, 2, 4, 7, 2.0, -1.0)),
    *(f"torch.special.{name}(s)" for name in ("expit", "erf", "exp2", "expm1", "log1p")),
    *(f"F.{name}(s)" for name in ("relu", "gelu", "silu", "elu", "leaky_relu", "softplus", "logsigmoid")),
    *(f"(s * 1.2345).{name}()" for name in ("bool", "int", "long", "half", "bfloat16", "float", "double")),
    *(f"torch.div({x}, rounding_mode={mode!r})" for mode in ("floor", "trunc") for x in ("i - 4, 2 * j - 7", "s, -2")),
    *"""
    -s + (+s) * abs(s - 1) + abs(abs(i - j))
    ~(i > j) * 3 + ~i + torch.bitwise_not(j)
    ((i > j) + (i > 3)) * 2 + (i > j) * (j > 2) + (i > j) ** 2
    2 ** s + gain ** (i - 3) + torch.pow(3, h) + s.pow(exponent=2)
    (1 - s) + 3 / (j + 1) + (gain - s) + gain / (i + 1) + s % 0.75 + s % -gain
    (i + 70000) * (j + 70000) * 70001 % 1000003 + (((i - 4) << 40) >> 38)
    torch.add(s, i, alpha=0.5) + s.sub(j, alpha=2) + torch.lerp(s, slopes[h], 0.25)
    s.clamp(-1, 2) + s.clamp(min=0.5) + torch.clip(s, max=gain) + s.clamp_min(j / 2) + s.clamp_max(0)
    (i - j).clamp(-2, 3) + i.clamp(min=1.5) + torch.clamp(i, h, 2 * h) + i.clamp(5, 2)
    torch.where(i >= j, s, -float("inf"))
    torch.where(i > j, 1, 0.5) + torch.where(flags[0], s, 2) + s.where(i > 2, gain) + gain.where(j > 2, s)
    s.masked_fill(i > j, -3) + i.masked_fill(j > 4, 2) + torch.masked_fill(s, j > 1, gain)
    x = s * 2; x.masked_fill_(i > j, 0).clamp_(max=1); F.relu(x, inplace=True); x
    x = s.clone(); x += 1; y = s ** 1; y *= 3; x + y + s
    x = abs(i - j); x += 1; x
    F.gelu(s, approximate="tanh") + F.elu(s, 0.5) + F.leaky_relu(s, 0.2) + F.softplus(s, 2.0, 3.0)
    torch.round(s * 1.2345, decimals=2)
    s + (s.round() - s).detach()
    i.to(s.dtype) / 2 + s.to(torch.int32) + s.to(dtype=torch.bool) + j.to(s) + j.type_as(gain) + s.type(torch.int64)
    s.to(s.device) + i.to(i.device, torch.float32) + torch.tensor(2.0, device=s.device, dtype=s.dtype)
    torch.zeros_like(s) + torch.ones_like(i) + torch.full_like(i, 2.5) + torch.full_like(i, 2.5, dtype=s.dtype)
    b.new_ones((), dtype=torch.bool) + s.new_zeros(()) + s.new_full((), 0.5) + i.new_tensor(3)
    torch.where(i > j, s, torch.finfo(s.dtype).min)
    s * np.float32(1.5) + np.int64(3) * i + (np.float64(2.5) - s)
    torch.ops.aten.tanh(s) + s.new_tensor([0.5, 2, 3])[h]
    s * slopes[h] + table[h, i - j] + table[0, j] + table[-1, -j] + table[h, 3] + slopes[1] * gain + single * i
    embedding(i + j)[..., 1] + F.embedding(j, table.T)[..., 2]
    table[h, ids[b, i]] + (ids[b, i] == ids[b, j]) + (flags[i] & ~flags[j]) + table.shape[1] - i
    True
    -2
    0.25
    gain
    """.strip().splitlines(),
]
# Each beside the same for a whole grid.
OF_ONE_POSITION = {
    "table[h][i] + table[:, j][h] + table[..., i][h] + table[h, :][j] + table[h, ...][1]": (
        "2 * table[h, i] + 2 * table[h, j] + table[h, 1]"
    ),
    "embedding(i - j + 8)[h] + F.embedding(j, table.T)[h]": "embedding.weight[i - j + 8, h] + table[h, j]",
    "x = j + 0; row = pairs[x]; x += 1; row[0]": "pairs[j, 0]",
    "torch.dot(short[h], short[b]) + short[h] @ short[0]": "(short[h] * (short[b] + short[0])).sum(-1)",
    "(pairs[i] == j.unsqueeze(-1)).any(dim=-1) + 2 * (j[..., None] > pairs[i]).all(-1) + (pairs[i] > 3).sum()": (
        "(pairs[i] == j[..., None]).any(-1) + 2 * (j[..., None] > pairs[i]).all(-1) + (pairs[i] > 3).sum(-1)"
    ),
    "(s * short[h]).tanh().mean() + short[h].amax() + short[h].min() + (slopes * i).sum() + (2 * short[h])[1]": (
        "(s[..., None] * short[h]).tanh().mean(-1) + short[h].amax(-1) + short[h].amin(-1) + slopes.sum() * i"
        " + 2 * short[h, 1]"
    ),
    "(pairs[:, :1][i] == j.unsqueeze(-1)).any(-1) + single[0] @ short[:, :1][h]": (
        "(pairs[i, 0] == j) + single[0, 0] * short[h, 0]"
    ),
    "s + s.dim() + short[h].size(0) + short[h].shape[-1]": "s + 8",
}
OPERATIONS = [source.strip() for source in OPERATIONS]


@pytest.mark.parametrize("source", OPERATIONS)
def test_each_operation_has_the_value_and_the_gradient_that_torch_gives_it(source):
    assert_means_the_same(source)


@pytest.mark.parametrize("source", OF_ONE_POSITION)
def test_a_row_of_a_tensor_may_be_indexed_again_or_reduced(source):
    assert_means_the_same(source, OF_ONE_POSITION[source])


def test_a_row_unpacks():
    assert_means_the_same("first, end = pairs[i]; (j >= first) & (j < end)", "(j >= pairs[i, 0]) & (j < pairs[i, 1])")


def test_the_tests_reach_every_lowering(monkeypatch):
    reached, call, names = set(), Tape.call, captured()
    monkeypatch.setattr(Tape, "call", lambda tape, name, *rest: reached.add(name) or call(tape, name, *rest))
    for source in (*OPERATIONS, *OF_ONE_POSITION):
        trace_score(function(source, names))
    tested = {LOWERINGS[name] for name in reached & LOWERINGS.keys()}
    untested = {name for name, lowering in LOWERINGS.items() if lowering not in tested and not name.startswith("__")}
    assert untested == {"approx.tanh", "item", "tolist"}  # In test_gym.py, and among the refusals.


# I: ints, B: bools, X: floats that are exact, so that rounding and comparing them has one answer, F: bounded floats.
LEAVES = {
    "I": ["i", "j", "h", "b", "(i - j)", "(j - 2 * i)", "ids[b, j % 40].long()"],
    "B": ["(i >= j)", "flags[j % 40]", "(h == 1)"],
    "X": ["((i - j) / 4)", "j.float()"],
    "F": ["s.tanh()", "s.sin()", "slopes[h]", "table[h, (i - j) % 40]", "(gain * s.cos())"],
}
FORMS = {
    "I": """({I} + {I}); ({N} - {I}); (-{I}); abs({I}); ({I} * {N}); ({I} // {N}); ({I} % {N}); ({I} % 50 * ({I} % 50));
        ({I} // ({I} | 1)); ({I} % ({I} | 1)); torch.fmod({I}, {N}); torch.div({I}, {N}, rounding_mode='trunc');
        ({I} >> ({I} & 3)); ({I} << 2); ({I} & {I}); ({I} ^ {N}); (~{I}); torch.minimum({I}, {I}); {I}.clamp(-5, 9);
        ({I} * 3000000019 % 1009); (({I} % 99 + 70000) * ({I} % 99 - 70000) // 99999989); (({I} << 33) >> 31);
        torch.where({B}, {I}, {I}); {B}.long(); {X}.long(); {I}.sign(); (({I} % 7 - 3) ** 3); (({I} % 5 - 2) ** h);
        ids[b, {I} % 80 - 40].long()""",
    "B": """({I} < {I}); ({I} >= {N}); ({N} > {I}); ({I} == {I}); ({X} <= {X}); ({X} != {I}); ({B} & {B}); ({B} | {B});
        ({B} ^ {B}); (~{B}); ({B} == {B}); torch.logical_and({I}, {B}); {I}.bool(); flags[{I} % 40];
        torch.where({B}, {B}, {B})""",
    "X": """({I} % 64 / 8); ({X} - {X}); ({X} * -0.5); {X}.floor(); {X}.ceil(); {X}.round(); {X}.trunc(); {X}.frac();
        ({X} % -1.5); ({X} // 0.5); torch.fmod({X}, 1.25); torch.maximum({X}, {X}); {X}.bfloat16().float()""",
    "F": """({F} + {F}); ({F} - {X}.cos()); ({F} * {F}.tanh()); ({F} / (2 + {F} ** 2)); (-{F}); abs({F}); {F}.erf();
        {F}.sin().exp(); {F}.cos().exp2(); {F}.tanh().expm1(); ({F} ** 2 + 1).log(); ({F}.abs() + 1).log2();
        {F}.square().log1p(); ({F} ** 2 + 1).sqrt(); (({F} ** 2 + 1) ** -0.5); (({F}.sin() + 2) ** {F}.cos());
        {F}.sigmoid(); F.softplus({F}); F.gelu({F}); F.silu({F}); F.elu({F}); {F}.relu(); {F}.clamp(-0.6, 0.7);
        torch.where({B}, {F}, {F}); ({F} * {B}); {F}.masked_fill({B}, 0.5); torch.maximum({F}, {F} - 0.3);
        table[h, {I} % 80 - 40]""",
}


def expression(draw, kind, depth):
    if kind == "N":
        return f"({draw.choice([-7, -4, -1, 2, 3, 8])})"
    if depth == 0:
        return draw.choice(LEAVES[kind])
    source = draw.choice(FORMS[kind].split(";")).strip()
    while "{" in source:
        at = source.index("{")
        source = source[:at] + expression(draw, source[at + 1], draw.randint(depth // 2, depth - 1)) + source[at + 3 :]
    return source


@pytest.mark.parametrize("kind", "IBX")
def test_random_exact_expressions(kind):
    for seed in range(150):
        source = expression(random.Random(seed), kind, 4)
        fn = function(source, captured())
        assert torch.equal(evaluated(trace_score(fn))[0], fn(*grid()).float()), source


def test_random_float_expressions_and_their_slopes():
    for seed in range(200):
        source = expression(random.Random(seed), "F", 4)
        fn, (score, *positions) = function(source, captured()), grid()
        values, slope, _ = evaluated(trace_score(fn))
        expected = fn(score.requires_grad_(), *positions) + 0 * score
        found = (expected.detach(), *torch.autograd.grad(expected.sum(), score))
        torch.testing.assert_close((values, slope), found, rtol=2e-5, atol=2e-6, msg=source)


@thinned("seed", range(10), gpu=[], interpreter=[0, 1])  # For a GPU, each takes minutes to compile.
def test_random_expressions_in_attention(seed, backend, device):
    draw, names = random.Random(seed), captured(device)
    terms = [expression(draw, "F", 3), expression(draw, "F", 3), f"{expression(draw, 'I', 4)} % 5 / 4"]
    source = f"s + table[h, j] * slopes[h] * gain + {' + '.join(terms)}"
    learned = ("table", "slopes", "gain")
    score_mod = Capturing(
        lambda *tensors: function(source, names | dict(zip(learned, tensors, strict=True))),
        tuple(names[name] for name in learned),
    )
    mask = function(f"{expression(draw, 'B', 4)} | (j % 8 == 0)", names, "b, h, i, j")
    dtype = torch.float16 if backend == "hopper" else torch.float32
    q, k, v = random_qkv(device, batch=2, q_len=21, kv_len=37, heads=(3, 1), dtype=dtype)
    assert_right(q, k, v, score_mod=score_mod, mask=mask, backend=backend)


def test_the_text_holds_no_number_and_no_tensor():
    def make(x, y, n, table):
        return lambda s, b, h, i, j: s * x + y - (i - j).clamp(-n, n) * table[h, 1]

    first, second = trace_score(make(1.0, 1.0, 0, torch.ones(2, 2))), trace_score(make(0.0, 2.5, 9, torch.ones(3, 4)))
    assert first.text == second.text
    assert (second.ints, second.floats) == ((-9, 9, 1), (0.0, 2.5))


def test_numbers_of_other_types_become_plain_ones():
    three = enum.IntEnum("Size", {"THREE": 3}).THREE
    mod = trace_score(lambda s, b, h, i, j: s * np.float64(0.5) + np.int8(2) * i + three + np.bool_(True))
    assert (mod.ints, mod.floats) == ((2, 3), (0.5,))
    assert type(mod.floats[0]) is float


def test_small_powers_become_products_and_roots():
    assert "pow" not in trace_score(lambda s, b, h, i, j: s**2 + (i - j) ** 3 + i**0.5 + j**-0.5 + s**-1).text


def test_tensors_are_the_callers_own_and_take_one_slot_each():
    table, twin = torch.nn.Parameter(torch.ones(2, 2)), torch.ones(2, 2)
    mod = trace_score(lambda s, b, h, i, j: table[h, i] + twin[h, i] + table[h][j])
    assert [id(x) for x in mod.tensors] == [id(table), id(twin)]


def test_arguments_lie_on_the_device_of_the_call():
    slopes = torch.ones(2)
    mod = trace_score(lambda s, b, h, i, j: slopes.to(h.device)[h], torch.device("meta"))
    assert mod.tensors[0].is_meta


class Relative(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.buckets, self.gain = torch.nn.Embedding(9, 2), torch.nn.Parameter(torch.tensor(0.7))

    def forward(self, score, b, h, q_idx, kv_idx):
        return self.gain * score + self.buckets((q_idx - kv_idx).clamp(-4, 4) + 4)[h]


def test_any_callable_is_traced():
    def shifted(by, score, b, h, q_idx, kv_idx, unused=None):
        return score + by

    module = Relative()
    assert [id(x) for x in trace_score(module).tensors] == [id(module.gain), id(module.buckets.weight)]
    assert trace_score(functools.partial(shifted, 2)).ints == (2,)
    assert trace_score(lambda *arguments: arguments[0] + 3).ints == (3,)


@pytest.mark.parametrize(
    "mask",
    [
        and_masks(lambda b, h, i, j: i >= j, or_masks(lambda b, h, i, j: j < 2, lambda b, h, i, j: i - j < 2)),
        noop_mask,
        lambda b, h, i, j: (i - j) % 3,
        lambda b, h, i, j: False,
    ],
)
def test_a_mask_gives_bools(mask):
    expected = torch.as_tensor(mask(*grid()[1:])).bool().expand(SIZES)
    assert torch.equal(evaluated(trace_mask(mask))[0], expected.float())


def test_traces_in_several_threads_do_not_meet():
    together = Barrier(4, timeout=30)

    def trace(n):
        def mod(s, b, h, i, j):
            s = s + n
            together.wait()
            return torch.tanh(s) * (n + 1)

        return trace_score(mod)

    with ThreadPoolExecutor(4) as pool:
        mods = list(pool.map(trace, range(4)))
    assert [mod.ints for mod in mods] == [(n, n + 1) for n in range(4)]
    assert len({mod.text for mod in mods}) == 1


class Straight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


REFUSALS = {
    r"asks whether .*torch\.where": [
        "i if i > j else j",
        "i > j and j > 0",
        "i > j or j > 0",
        "not i > j",
        "0 < i < 5",
        "min(i, j)",
        "max(i, 3)",
        "h in (0, 2)",
        "h in slopes[1:].tolist()",
    ],
    r"as a Python number, .* `x\.long\(\)`": [
        "int(i)",
        "float(i)",
        "i.item()",
        "math.exp(i)",
        "math.floor(i)",
        "round(i)",
    ],
    r"as a Python int, .* `table\[h\]`": ["[1, 2, 3][h]", "{0: 1}[h]", "range(h)", "np.ones(3)[h]", "slopes[h:]"],
    r"shape \(3, 40\) with 1 of its 2 axes indexed": ["i + table[h]", "table[h]", "table[:, j] > 0"],
    r"shape \(3, 40\) with 0 of its 2 axes indexed": ["i + table", "table * i", "torch.where(i > j, table, 0)"],
    r"shape \(3,\) with 0 of its 1 axes indexed": ["slopes * i", "slopes"],
    r"shape \(2, 200\) with 1 of its 2 axes .* up to 128": ["torch.ones(2, 200)[b].sum()"],
    r"gives 3 indices to a tensor of shape \(3, 40\)": ["table[b, h, i]", "table[h][i, j]"],
    "indexes a value that it computed": ["slopes[h][i]", "i[0]", "(2 * table[h])[j]"],
    "with a slice, a list or None": ["table[h, 1:3]", "table[h, None]", "table[h, [0, 1]]"],
    r"indexes a tensor with a float; .* //": ["table[h, i / 2]", "table[h, 1.0]"],
    "indexes a tensor with a bool": ["slopes[i > j]"],
    "rows of different lengths": ["(short[h] * pairs[i]).sum()"],
    "single value, or reduces one": ["i.sum()", "[x for x in i]", "i.max()"],
    r"with a number or an axis; write `x\.clamp": ["i.max(0)"],
    r"to a float\. .* bind tighter": ["i / 2 & j", "~(i / 2)", "1.0 << i", "i > 0.5 & j > 0", "gain | (i > j)"],
    "returned None": ["None"],
    "returned a tuple": ["i, j"],
    "computes with a (str|NoneType|list|ndarray)": ["i + 'a'", "i * None", "i == [1]", "i + np.ones(2)"],
    "changes a tensor in place": ["x = torch.zeros(()); x.add_(i); x"],
    "assigns to an element": ["x = torch.zeros(3); x[h] = 1; i"],
    "converts to torch.(complex64|float8)": ["i.to(torch.complex64)", "i.to(torch.float8_e4m3fn)"],
    "converts to 'torch.FloatTensor'; give a dtype": ["i.type('torch.FloatTensor')"],
    "reads a tensor of torch.complex64": ["torch.ones(3, dtype=torch.complex64)[h]"],
    "rounding_mode='up'": ["i.div(2, rounding_mode='up')"],
    r"padding_idx.* `embedding\.weight": ["F.embedding(i, table, padding_idx=0)[h]"],
    r"makes a tensor of .* `x\.to": ["torch.tensor(i)", "torch.as_tensor(i, dtype=torch.float32)", "len(i)"],
}


@pytest.mark.parametrize(("message", "source"), [(text, x) for text, sources in REFUSALS.items() for x in sources])
def test_what_cannot_be_traced_is_named_with_a_way_to_write_it(message, source):
    with pytest.raises(TypeError, match=f"^score_mod .*{message}"):
        trace_score(function(source, captured()))
    with pytest.raises(TypeError, match=f"^mask .*{message}"):
        trace_mask(function(source, captured(), "b, h, i, j"))


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("torch.lgamma(s)", "lgamma"),
        ("s.softmax(-1)", "softmax"),
        ("torch.stack([i, j])", "stack"),
        ("F.dropout(s)", "dropout"),
        ("torch.rand_like(s)", "rand_like"),
        ("torch.ops.prims.neg(s)", "prims.neg"),
        ("torch.exp(s, out=gain)", "exp"),
    ],
)
def test_an_unknown_function_is_named(source, name):
    with pytest.raises(NotImplementedError, match=f"^score_mod calls `{name}`.* cannot be traced"):
        trace_score(function(source, captured()))


def test_a_mask_must_not_return_a_float():
    with pytest.raises(TypeError, match=r"mask returned a float.* use score_mod"):
        trace_mask(lambda b, h, i, j: torch.where(i >= j, 0.0, -math.inf))


def test_the_wrong_number_of_parameters_is_told_from_a_fault_within():
    with pytest.raises(TypeError, match=r"score_mod takes \(b, h, i, j\); it must take 5: f\(score, b, h, q_idx"):
        trace_score(lambda b, h, i, j: i)
    with pytest.raises(TypeError, match=r"mask takes \(score, b, h, q_idx, kv_idx\); it must take 4"):
        trace_mask(Relative())
    with pytest.raises(TypeError, match=r"mask takes \(\); it must take 4"):
        trace_mask(ww.masks.causal)
    with pytest.raises(TypeError, match="mask must be a function"):
        trace_mask("causal")
    with pytest.raises(TypeError, match=r"^object of type 'int' has no len"):
        trace_mask(lambda b, h, i, j: len(3))


def test_an_int_past_64_bits_is_refused():
    with pytest.raises(ValueError, match=f"mask uses {2**63}, which does not fit"):
        trace_mask(lambda b, h, i, j: i < 2**63)


@pytest.mark.parametrize("source", ["i + kept[0]", "kept[0] + 1", "table[kept[0], i]", "kept[1][j]", "kept[2].sum()"])
def test_a_value_kept_from_another_trace_is_refused(source):
    names = captured() | {"kept": []}
    trace_score(function("kept.extend([h, table[h], short[h] * 2]); s", names))
    with pytest.raises(TypeError, match="score_mod uses a value kept from another call"):
        trace_score(function(source, names))


def test_a_backward_of_the_callers_own_is_never_dropped():
    def mod(score, b, h, q_idx, kv_idx):
        return Straight.apply(score)

    with pytest.raises(TypeError, match=r"autograd\.Function, whose backward cannot be traced"):
        trace_score(mod)
    with pytest.raises(Exception, match=r"autograd\.Function, whose backward cannot be traced"):
        compiled_trace(mod)
    with torch.no_grad():
        assert torch.equal(evaluated(trace_score(mod))[0], grid()[0].round())


def compiled_trace(fn):
    torch.compiler.reset()
    return Mod(*torch.compile(lambda: tuple(trace_score(fn)), fullgraph=True, backend="eager")())


def assert_compiles_to_the_same(sources):
    names = captured()
    functions = [function(source, names) for source in sources]
    torch.compiler.reset()
    trace_all = torch.compile(lambda: [trace_score(fn) for fn in functions], fullgraph=True, backend="eager")
    for source, fn, mod in zip(sources, functions, trace_all(), strict=True):
        torch.testing.assert_close(
            evaluated(mod)[:2], evaluated(trace_score(fn))[:2], rtol=0, atol=0, equal_nan=True, msg=source
        )


def test_dynamo_shows_the_tracer_every_operator():
    forms = [f"(i + 1) {op} 3" for op in OPERATORS.split()] + [f"5 {op} (j + 1)" for op in OPERATORS.split()]
    assert_compiles_to_the_same([" + ".join(f"({form}).float()" for form in forms), "-s + (+s) * abs(s - 1) + ~abs(i)"])


@pytest.mark.slow
@pytest.mark.parametrize("part", range(4))
def test_dynamo_shows_the_tracer_every_operation(part):
    assert_compiles_to_the_same([*OPERATIONS, *OF_ONE_POSITION][part::4])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("s + int(i)", "as a Python number"),
        ("torch.lgamma(s)", "calls `lgamma`"),
        ("first, end = pairs[i]; first", "loops over a row"),
    ],
)
def test_dynamo_passes_on_a_refusal(source, message):
    with pytest.raises(Exception, match=message):
        compiled_trace(function(source, captured()))


def outside(score, b, h, q_idx, kv_idx):
    return score - 0.1 * abs(q_idx - kv_idx) / (h + 1)


def from_outside(module, q, k, v, extra, **options):
    return ww.attention(q, k, v, score_mod=outside, mask=or_masks(lambda b, h, i, j: ~(j > i)), **options)


def from_an_input(module, q, k, v, extra, **options):
    return ww.attention(q, k, v, score_mod=lambda s, b, h, i, j: s * extra[h, j] + extra[h][i], **options)


def from_an_intermediate(module, q, k, v, extra, **options):
    decay, keep = F.logsigmoid(extra).cumsum(-1), extra > -1

    def mask(b, h, i, j):
        return keep[h, j] | (j < 2)

    return ww.attention(q, k, v, score_mod=lambda s, b, h, i, j: s + decay[h, i] - decay[h, j], mask=mask, **options)


def from_a_module(module, q, k, v, extra, **options):
    return ww.attention(q, k, v, score_mod=module, **options)


def from_shapes(module, q, k, v, extra, **options):
    length = q.shape[1]

    def score_mod(s, b, h, i, j):
        return torch.where(length // 2 > i - j, s + j / length, -math.inf)

    return ww.attention(q, k, v, score_mod=score_mod, mask=lambda b, h, i, j: j < length - 2, **options)


def recomputed(module, q, k, v, extra, **options):
    return checkpoint(functools.partial(from_an_intermediate, module, **options), q, k, v, extra, use_reentrant=False)


def assert_compiled_matches(call, device, lengths, **compiling):
    torch.compiler.reset()
    module, compiled = Relative().to(device), torch.compile(call, **compiling)
    for number, length in enumerate(lengths):
        tensors = [*random_qkv(device, q_len=length, dtype=torch.float32), torch.randn(2, length, device=device)]
        leaves, results = [*(x.requires_grad_() for x in tensors), *module.parameters()], []
        for run in (call, compiled):
            with torch.compiler.set_stance("fail_on_recompile" if number and compiling.get("dynamic") else "default"):
                out = run(module, *tensors, backend="reference")
            results.append((out, *torch.autograd.grad(out.square().sum(), leaves, materialize_grads=True)))
        torch.testing.assert_close(*results)


@pytest.mark.real_buffers
@pytest.mark.parametrize(
    "call",
    [
        *(from_a_module, from_shapes, recomputed),
        *(pytest.param(call, marks=pytest.mark.slow) for call in (from_outside, from_an_input, from_an_intermediate)),
    ],
)
@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.slow), True])
def test_mods_and_what_they_capture_compile_into_one_graph(call, dynamic, device):
    lengths = (11, 19) if dynamic else (11,)
    assert_compiled_matches(call, device, lengths, fullgraph=True, dynamic=dynamic, backend="aot_eager")


@pytest.mark.slow
@pytest.mark.real_buffers
@pytest.mark.parametrize("call", [from_an_intermediate, from_a_module, from_shapes])
def test_inductor_takes_mods(call, device):
    assert_compiled_matches(call, device, (11, 19), fullgraph=True, dynamic=True)


@pytest.mark.real_buffers
def test_a_compiled_call_follows_the_numbers_that_a_mod_closes_over(device):
    def attend(q, slope, reach):
        def score_mod(s, b, h, i, j):
            return torch.where(i - j < reach, s + slope * j, -9.0)

        return ww.attention(q, q, q, score_mod=score_mod, backend="reference")

    torch.compiler.reset()
    compiled, q = torch.compile(attend, fullgraph=True, backend="aot_eager"), torch.randn(1, 9, 1, 16, device=device)
    for slope, reach in ((0.5, 2), (-0.25, 3), (0.125, 5)):
        torch.testing.assert_close(compiled(q, slope, reach), attend(q, slope, reach))


@pytest.mark.real_buffers
@pytest.mark.parametrize("strict", [False, True])
def test_mods_are_exported(strict, device):
    def score_mod(s, b, h, i, j):
        s /= 2
        return s - (7 // (j + 1) + i % 3) * (~(i > 4) & (2 < j))  # noqa: SIM300

    class Layer(Relative):
        def forward(self, q):
            def learned(s, b, h, i, j):
                return score_mod(s, b, h, i, j) + self.buckets.weight[j, h]

            return ww.attention(q, q, q, score_mod=learned, backend="reference")

    layer, q = Layer().to(device), torch.randn(1, 9, 2, 16, device=device)
    torch.testing.assert_close(torch.export.export(layer, (q,), strict=strict).module()(q), layer(q))


@pytest.mark.real_buffers
def test_a_graph_break_inside_a_mod_changes_nothing(device):
    def call(module, q, k, v, extra, **options):
        def score_mod(s, b, h, i, j):
            distance = abs(i - j)
            torch._dynamo.graph_break()
            return s * extra[h, j] - distance * ~(i > 4)

        return ww.attention(q, k, v, score_mod=score_mod, **options)

    assert_compiled_matches(call, device, (11, 12), backend="aot_eager")
