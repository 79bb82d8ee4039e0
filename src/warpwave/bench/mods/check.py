"""What a variant should give, in float32, on a sample: the first group of heads of the batch and the last."""

import math
from functools import partial

import torch
from torch import Tensor

from warpwave.bench import check
from warpwave.bench.cases import Inputs
from warpwave.bench.mods.cases import Case
from warpwave.bench.results import Result
from warpwave.bench.runners import Call, Runner

RATE_TOLERANCE = 0.01  # Some kernels round the rate of dropout to 8 bits.


def admit(runner: Runner, case: Case, inputs: Inputs, want: list[Tensor] | None) -> tuple[Call | None, Result]:
    """As `bench.check.admit`. With dropout `want` is None, since every runner draws a mask of its own."""
    answer = partial(_expected_with_dropout, runner, case, inputs) if want is None else want
    return check.admit(runner, case, inputs, answer, sample=partial(sample, case))


def _places(case: Case) -> list[tuple[int, int]]:
    """The batch row and kv head of each group in the sample."""
    return [(0, 0), (case.batch - 1, case.kv_heads - 1)]


def sample(case: Case, x: Tensor) -> Tensor:
    """(2 x length, heads of a group, dim), from a tensor laid out like q or like k."""
    x = x.reshape(case.batch, case.length, case.kv_heads, -1, case.dim)
    return torch.cat([x[batch, :, kv_head] for batch, kv_head in _places(case)])


def expected(case: Case, inputs: Inputs, kept: Tensor | None = None) -> list[Tensor]:
    """The samples of out, dq, dk and dv. `kept` is dropout's mask: (2 x length, heads of a group, length)."""
    device, group = inputs.q.device, case.heads // case.kv_heads
    (mask, score_mod, _), at = case.mods(device), torch.arange(case.length, device=device)
    q, k, v, grad_out = (sample(case, x).float().unflatten(0, (2, -1)) for x in inputs)
    out, dq, dk, dv = results = [torch.zeros_like(x) for x in (grad_out, q, k, v)]
    for place, (batch, kv_head) in enumerate(_places(case)):
        for member in range(group):
            b, h = torch.tensor([batch, kv_head * group + member], device=device)
            for rows in case.row_blocks():
                own, shared = (place, rows, member), (place, slice(None), 0)
                leaves = [x.detach().requires_grad_() for x in (q[own], k[shared], v[shared])]
                s = leaves[0] * case.dim**-0.5 @ leaves[1].T
                if score_mod is not None:
                    s = score_mod(s, b, h, at[rows, None], at)
                if mask is not None:
                    s = s.where(mask(b, h, at[rows, None], at), -math.inf)
                p = s.softmax(-1)
                if kept is not None:
                    p = p * kept.unflatten(0, (2, -1))[own] / (1 - case.dropout)
                block = p @ leaves[2]
                grads = torch.autograd.grad(block, leaves, grad_out[own])
                out[own], dq[own] = block.detach(), grads[0]
                dk[shared] += grads[1]
                dv[shared] += grads[2]
    return [x.flatten(0, 1) for x in results]


def _expected_with_dropout(runner: Runner, case: Case, inputs: Inputs) -> list[Tensor]:
    """Read the runner's own mask, then seed the generator so that its next call draws the same one.

    With q = 0 and a piece of the identity for v, an output is non-zero just where its key was kept.
    """
    v, pieces = torch.zeros_like(inputs.v), []
    call = runner.bind(case, inputs._replace(q=torch.zeros_like(inputs.q), v=v))
    identity = torch.eye(case.dim, device=v.device)[:, None]
    for first in range(0, case.length, case.dim):
        v.zero_()[:, first : first + case.dim] = identity[: case.length - first]
        torch.manual_seed(0)
        with call.context():
            out = call.forward().detach()
        pieces.append(sample(case, out.transpose(1, 2) if call.heads_first else out) != 0)
    kept = torch.cat(pieces, -1)[..., : case.length]
    rate = 1 - int(kept.count_nonzero()) / (kept.numel() * (case.length + 1) / (2 * case.length))
    if abs(rate - case.dropout) > RATE_TOLERANCE:
        raise ArithmeticError(f"it dropped {rate:.3f} of the weights, not {case.dropout}")
    torch.manual_seed(0)
    return expected(case, inputs, kept)
