"""Private layouts for the drop-ins, whose callers see the tensors through views.

A view costs some microseconds of host time, and a kernel needs only addresses and strides. So an eager call plans for
the real layout, and allocates its output already viewed. Any other call takes the views.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Form(NamedTuple):
    layout: str  # the real one
    order: tuple[int, ...] = ()  # of the caller's axes in that. If empty, it is the output's heads that are merged.

    def real(self, x: Tensor) -> Tensor:
        """Of q, k or v."""
        return x.permute(self.order) if self.order else x

    def real_sizes(self, sizes: Sequence[int]) -> tuple[int, ...]:
        """The same for a shape or strides."""
        return tuple(sizes[axis] for axis in self.order or range(len(sizes)))

    def seen(self, x: Tensor) -> Tensor:
        """The inverse of `real`."""
        return x.permute([self.order.index(axis) for axis in range(4)]) if self.order else x

    def real_output(self, out: Tensor, q: Tensor, v: Tensor) -> Tensor:
        return self.real(out) if self.order else out.unflatten(-1, (q.shape[-2], v.shape[-1]))

    def seen_output(self, out: Tensor) -> Tensor:
        return self.seen(out) if self.order else out.flatten(-2)


FORMS = {
    "bhsd over bshd": Form("bshd", (0, 2, 1, 3)),
    "bhsd over sbhd": Form("sbhd", (2, 0, 1, 3)),
    "bshd merged": Form("bshd"),
    "sbhd merged": Form("sbhd"),
    "thd merged": Form("thd"),
}


def following(q: Tensor) -> str:
    """For (batch, heads, length, dim): the layout whose output lies in memory as q does, as PyTorch's would."""
    batch, head, row, _ = q.stride()
    if row <= head or q.shape[2] == 1 or q.is_contiguous():
        return "bhsd"
    return "bhsd over bshd" if row <= batch or batch == 0 else "bhsd over sbhd"
