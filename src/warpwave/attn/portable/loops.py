"""How loops are compiled. On AMD, one that takes few turns must not be the one that sets a kernel's registers."""

import triton
import triton.language as tl


@triton.constexpr_function
def lean(SPEC: tl.constexpr, SHORT: tl.constexpr) -> bool:
    """Whether to work a loop's constants out at every turn, rather than hold them."""
    return bool(SHORT and SPEC.threads)


@triton.constexpr_function
def stages(SPEC: tl.constexpr, EDGE: tl.constexpr) -> int | None:
    """None stands for the launch's own. Only a mask function can make many blocks edges."""
    return 1 if EDGE and SPEC.threads and SPEC.mask.value is None else None
