"""The fp32 product of dense matrices on the CPU, for tall operands.

A tile of the result stays in registers while a block of the inner dim goes by. The right operand's block is first
copied into panels as wide as a tile, which the tile then reads in order.
"""

import numpy as np
from torch import Tensor

from scalegnn_kernels.buffers import empty
from scalegnn_kernels.jit import as_array, helper, kernel
from scalegnn_kernels.lanes import LANES, read, write
from scalegnn_kernels.threads import count_parts, launch
from scalegnn_kernels.vectors import CACHE_LINE, MAX_VECTORS, load, multiply_add, prefetch, store, zeros

# A tile takes three quarters of the vector registers.
_TILE_ROWS = 6
_TILE_VECTORS = MAX_VECTORS // 4
_TILE_WIDTH = _TILE_VECTORS * LANES
# A block of each operand fits the second cache.
_BLOCK_ROWS = 8 * _TILE_ROWS
_BLOCK_DEPTH = 256
_LINE = CACHE_LINE // 4
_ADDS_PER_NANOSECOND = 64


def multiply(a: Tensor, b: Tensor, addend: Tensor | None, out: Tensor) -> None:
    """Set `out` to `a @ b + addend`, where the addend is a row, or `out` itself. No dim may be empty."""
    (num_rows, depth), width = a.shape, b.shape[1]
    a = a if 1 in a.stride() else a.contiguous()
    b = b if b.stride(1) == 1 else b.contiguous()
    operands = (_flat(a), *a.stride(), _flat(b), b.stride(0))
    target = as_array(out)
    start = target[:0] if addend is None else as_array(addend).reshape(-1, width)
    scratch_size = min(depth, _BLOCK_DEPTH) * (-(-width // _TILE_WIDTH) * _TILE_WIDTH + _BLOCK_ROWS)
    work = num_rows * depth * width // _ADDS_PER_NANOSECOND

    # The longer dim is split. Parts of the inner one each need a result of their own.
    if depth <= 4 * num_rows:
        parts = min(count_parts(work), -(-num_rows // _BLOCK_ROWS))
        partials = out[:0]
    else:
        parts = min(count_parts(work), -(-depth // (4 * num_rows)))
        partials = empty((parts - 1, num_rows, width), out.dtype, out.device)
    # Allocated here, as a torch call in a part would make the threads hand Python's lock back and forth.
    others, scratches = as_array(partials), as_array(out.new_empty(parts, -(-scratch_size // _LINE) * _LINE))

    def multiply_part(part: int, parts: int) -> None:
        if len(others):
            span = (0, num_rows, depth * part // parts, depth * (part + 1) // parts)
        else:
            span = (num_rows * part // parts, num_rows * (part + 1) // parts, 0, depth)
        ends = (target[:0], others[part - 1]) if len(others) and part else (start, target)
        _multiply_span(*operands, *span, *ends, scratches[part])

    launch(multiply_part, parts)
    for partial in partials:
        out += partial


def _flat(matrix: Tensor) -> np.ndarray:
    """The memory from a matrix's first element to its last."""
    extent = sum((size - 1) * stride for size, stride in zip(matrix.shape, matrix.stride(), strict=True)) + 1
    return as_array(matrix.detach().as_strided((extent,), (1,)))


@kernel
def _multiply_span(
    a: np.ndarray,
    row_stride: int,
    step: int,
    b: np.ndarray,
    b_stride: int,
    first_row: int,
    last_row: int,
    first_inner: int,
    last_inner: int,
    start: np.ndarray,
    out: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Multiply a range of rows over a range of the inner dim, and add `start`: nothing, one row, or all of them."""
    width = out.shape[1]
    panels = -(-width // _TILE_WIDTH)
    block_depth = _BLOCK_DEPTH if step == 1 else _BLOCK_DEPTH // 2
    for inner in range(first_inner, last_inner, block_depth):
        depth = min(block_depth, last_inner - inner)
        _pack(b, inner * b_stride, b_stride, depth, width, scratch, 0, _TILE_WIDTH)
        addend = start if inner == first_inner else out
        # While they work, the tiles request what comes next: each from a cursor, at a pace that just covers it.
        tiles = panels * -(-(last_row - first_row) // _TILE_ROWS)
        next_a, a_pace = first_row * row_stride + (inner + depth) * step, min(_LINE, -(-step // tiles))
        next_b = min(inner + depth, last_inner - 1) * b_stride
        b_pace = min(_LINE, -(-b_stride // tiles)) if inner + depth < last_inner else 0
        for block in range(first_row, last_row, _BLOCK_ROWS):
            height = min(_BLOCK_ROWS, last_row - block)
            left, origin, down, along = a, block * row_stride + inner * step, row_stride, step
            if step == 1:
                next_a = origin + height * row_stride
                a_pace = min(_LINE, -(-_TILE_ROWS * row_stride // (panels * depth)))
            else:
                # The rows of a transposed operand often lie a power of two apart, and would evict one another.
                packed = panels * depth * _TILE_WIDTH
                _pack(a, origin, step, depth, height, scratch, packed, _BLOCK_ROWS)
                left, origin, down, along = scratch, packed, 1, _BLOCK_ROWS
            for panel in range(panels):
                column = panel * _TILE_WIDTH
                vectors = min(_TILE_VECTORS, -(-(width - column) // LANES))
                for row in range(0, height, _TILE_ROWS):
                    source = (origin + row * down, down, along, column * depth, depth)
                    place = (block + row, min(_TILE_ROWS, height - row), column)
                    ahead = (a, next_a, a_pace, b, next_b, b_pace)
                    next_a, next_b = next_a + depth * a_pace, next_b + depth * b_pace
                    if _TILE_VECTORS == 4 and vectors == 4:
                        _tile((0, 0, 0, 0), left, scratch, source, addend, out, place, ahead)
                    elif _TILE_VECTORS == 4 and vectors == 3:
                        _tile((0, 0, 0), left, scratch, source, addend, out, place, ahead)
                    elif vectors == 2:
                        _tile((0, 0), left, scratch, source, addend, out, place, ahead)
                    else:
                        _tile((0,), left, scratch, source, addend, out, place, ahead)


@helper
def _pack(
    source: np.ndarray, origin: int, stride: int, depth: int, width: int, out: np.ndarray, offset: int, panel_width: int
) -> None:
    """Copy `depth` rows into panels that follow one another from `offset`, padding the last vector with zeros."""
    for row in range(depth):
        for column in range(0, width, LANES):
            at, inside = origin + row * stride + column, column % panel_width
            vector = read(source, at, width - column)
            write(vector, out, offset + (column - inside) * depth + row * panel_width + inside, LANES)


@helper
def _tile(
    registers: tuple[int, ...],
    left: np.ndarray,
    panels: np.ndarray,
    source: tuple[int, int, int, int, int],
    addend: np.ndarray,
    out: np.ndarray,
    place: tuple[int, int, int],
    ahead: tuple[np.ndarray, int, int, np.ndarray, int, int],
) -> None:
    origin, down, along, panel, depth = source
    row, height, column = place
    a, next_a, a_pace, b, next_b, b_pace = ahead
    width, full_width = out.shape[1], len(registers) * LANES
    for i in range(height):
        for line in range(0, full_width, _LINE):
            prefetch(out, (row + i) * width + column + line)
    # A short tile repeats its last row, rather than read beyond it.
    last = height - 1
    d1, d2, d3, d4, d5 = min(1, last) * down, min(2, last) * down, min(3, last) * down, min(4, last) * down, last * down
    t0 = t1 = t2 = t3 = t4 = t5 = zeros(out, registers)
    for inner in range(depth):
        prefetch(a, next_a + inner * a_pace)
        prefetch(b, next_b + inner * b_pace)
        right, at = load(t0, panels, panel + inner * _TILE_WIDTH, full_width), origin + inner * along
        t0 = multiply_add(left[np.uint64(at)], right, t0)
        t1 = multiply_add(left[np.uint64(at + d1)], right, t1)
        t2 = multiply_add(left[np.uint64(at + d2)], right, t2)
        t3 = multiply_add(left[np.uint64(at + d3)], right, t3)
        t4 = multiply_add(left[np.uint64(at + d4)], right, t4)
        t5 = multiply_add(left[np.uint64(at + d5)], right, t5)
    for i in range(height):
        if len(addend):
            at = min(row + i, len(addend) - 1) * width + column
            t0 = multiply_add(1.0, load(t0, addend, at, width - column), t0)
        store(t0, out, (row + i) * width + column, width - column)
        t0, t1, t2, t3, t4 = t1, t2, t3, t4, t5
