"""Head dims that are not powers of two, as Gluon's shapes must be.

A block of rows in shared memory is a tuple of equal pieces side by side: three for a width of 192, two for 256, and
otherwise one. Products stop at its `DEPTH`, short of the zeros that pad it. So they take it in parts, such as 64 and
32 columns for a depth of 96, and an accumulator is a tuple of such parts.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from warpwave.runtime import pipeline
from warpwave.runtime.pipeline import GROUP_ROWS


@gluon.constexpr_function
def columns(width: int) -> int:
    """Of one piece. ptxas refuses a product of 256 in a kernel that starts with 128 registers a thread."""
    return min(width & -width, 128)


@gluon.constexpr_function
def wide(SPEC: gl.constexpr) -> bool:
    """Whether a head dim is past 128, where registers and shared memory must be shared out differently."""
    return max(SPEC.qk_width.value, SPEC.v_width.value) > 128


@gluon.constexpr_function
def narrow(SPEC: gl.constexpr) -> bool:
    """Whether both head dims are 64 wide, where there are registers to spare and exponentials set the pace."""
    return SPEC.qk_width.value + SPEC.v_width.value == 128


@gluon.jit
def buffers(dtype: gl.constexpr, SLOTS: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr) -> gl.tensor:
    return pipeline.buffers(dtype, SLOTS * WIDTH // columns(WIDTH), ROWS, columns(WIDTH))


@gluon.jit
def block(buffers: gl.tensor, slot: gl.tensor, WIDTH: gl.constexpr) -> gl.tuple:
    COUNT: gl.constexpr = WIDTH // columns(WIDTH)
    made: gl.tuple = ()
    for i in gl.static_range(COUNT):
        made += (buffers.index(slot * COUNT + i),)
    return made


@gluon.jit
def cut(block: gl.tuple, FIRST: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    """Some columns of a block in shared memory, all in one piece."""
    EACH: gl.constexpr = block[0].shape[1]
    return block[FIRST // EACH] if COLUMNS == EACH else block[FIRST // EACH].slice(FIRST % EACH, COLUMNS, dim=1)


@gluon.jit
def down_to(block: gl.tuple, DEPTH: gl.constexpr) -> gl.tuple:
    """A block's first `DEPTH` columns, in as few powers of two as there can be."""
    parts: gl.tuple = ()
    for FIRST in gl.static_range(0, DEPTH, 16):
        if _part_at(FIRST, DEPTH, block[0].shape[1]) > 0:
            parts += (cut(block, FIRST, _part_at(FIRST, DEPTH, block[0].shape[1])),)
    return parts


@gluon.constexpr_function
def _part_at(first: int, depth: int, most: int) -> int:
    """The columns of the part that starts at `first`, or 0 if none does."""
    columns = min(most, 1 << ((depth ^ first).bit_length() - 1))
    return columns if first % columns == 0 else 0


@gluon.jit
def in_registers(parts: gl.tuple, COLUMNS: gl.constexpr) -> gl.tuple:
    """For `start_dots` with a result of this many columns."""
    return [part.load(pipeline.left_operand(COLUMNS)) for part in parts]


@gluon.jit
def start_dots(left: gl.tuple, right: gl.tuple, addend: gl.tensor, ADD: gl.constexpr) -> gl.tensor:
    """Start each row of `left` times each row of `right`, both from `down_to`. Each part counts as a product."""
    total = warpgroup_mma(left[0], right[0].permute((1, 0)), addend, use_acc=ADD, is_async=True)
    for i in gl.static_range(1, len(left)):
        total = warpgroup_mma(left[i], right[i].permute((1, 0)), total, is_async=True)
    return total


@gluon.constexpr_function
def summed(depth: int) -> int:
    """The columns of an accumulator. Products of 32 and of 16 columns take longer than one of 64."""
    return depth + 16 if depth % 64 == 48 else depth


@gluon.jit
def addends(buffers: gl.tensor, slot: gl.tensor, DEPTH: gl.constexpr, WIDTH: gl.constexpr) -> gl.tuple:
    """A block in the parts of its accumulator, for `start_sums`."""
    return down_to(block(buffers, slot, WIDTH), summed(DEPTH))


@gluon.jit
def zeros(DEPTH: gl.constexpr, WIDTH: gl.constexpr) -> gl.tuple:
    """A warpgroup's accumulator."""
    made: gl.tuple = ()
    for FIRST in gl.static_range(0, summed(DEPTH), 16):
        if _part_at(FIRST, summed(DEPTH), columns(WIDTH)) > 0:
            made += (zero_part(_part_at(FIRST, summed(DEPTH), columns(WIDTH))),)
    return made


@gluon.jit
def zero_part(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([GROUP_ROWS, COLUMNS], gl.float32, pipeline.accumulator(COLUMNS))


@gluon.constexpr_function
def before(accumulator: gl.tuple_type, part: int) -> int:
    """The columns ahead of one of its parts."""
    return sum(int(x.shape[1]) for x in accumulator.types[:part])


@gluon.jit
def scale_rows(total: gl.tuple, by: gl.tensor) -> gl.tuple:
    return [x * gl.convert_layout(by, gl.SliceLayout(1, x.type.layout))[:, None] for x in total]


@gluon.jit
def as_weights(x: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(x, pipeline.left_operand(columns(WIDTH)))


@gluon.jit
def start_sums(weights: gl.tensor, parts: gl.tuple, total: gl.tuple) -> gl.tuple:
    """Start to add weighted sums of a block's rows to an accumulator. Each part counts as a product."""
    started: gl.tuple = ()
    for i in gl.static_range(len(parts)):
        left = gl.convert_layout(weights, pipeline.left_operand(parts[i].shape[1]), assert_trivial=True)
        started += (warpgroup_mma(left, parts[i], total[i], is_async=True),)
    return started


@gluon.jit
def finish_sums(started: gl.tuple, weights: gl.tensor) -> gl.tuple:
    """Wait for every product. Until then the weights keep their registers."""
    return warpgroup_mma_wait(0, deps=started + (weights,))[: len(started)]  # noqa: RUF005  (Triton has no `*`)
