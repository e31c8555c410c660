"""Random walks that depend only on a seed and each walk's number, so on no rank, thread or batch."""

from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.csr import Csr
from scalegnn_kernels.gpu import examples, guard
from scalegnn_kernels.hashing import mix, stream, stream_in_torch
from scalegnn_kernels.jit import as_array, helper, kernel, runs_numba
from scalegnn_kernels.threads import count_parts, even_range, launch
from scalegnn_kernels.vectors import prefetch

_IN_FLIGHT = 64  # So many walks take each step together, which hides the wait for memory.


def walk(path: Sequence[Csr], starts: Tensor, numbers: Tensor, length: int, seed: int) -> Tensor:
    """`[walks, length + 1]` nodes. Step s takes a uniform entry of `path[s % len(path)]`; a dead end leads to -1.

    The `starts` are checked on the CPU, and trusted on a device.
    """
    for matrix, following in zip(path, [*path[1:], path[0]][: length - 1], strict=False):
        if matrix.num_cols > following.shape[0]:
            raise ValueError(f"A walk cannot go on from {matrix} to {following}.")
    if not runs_numba(starts):
        columns, seed = [starts.long()], mix(seed)
        for turn, matrix in zip(range(length), cycle(path)):
            step = _step_in_triton if len(starts) and matrix.nnz else _step_in_torch
            columns.append(step(columns[-1], numbers, matrix.indptr, matrix.indices, seed, turn))
        return torch.stack(columns, 1)
    out = _started(starts, length)
    if len(starts) and not 0 <= int(starts.min()) <= int(starts.max()) < path[0].shape[0]:
        raise IndexError(f"'starts' must be rows of {path[0]}.")
    wide = any(matrix.indices.dtype == torch.int64 for matrix in path)
    indices = tuple(as_array(matrix.indices.long() if wide else matrix.indices) for matrix in path)
    arguments = tuple(as_array(matrix.indptr) for matrix in path), indices, as_array(numbers), np.uint64(mix(seed))
    launch(_walk, count_parts(8 * out.numel()), *arguments, as_array(out))
    return out


def wander(sizes: Sequence[int], starts: Tensor, numbers: Tensor, length: int, seed: int) -> Tensor:
    """The same without edges: step s goes to any of `sizes[s % len(sizes)]` nodes."""
    if not runs_numba(starts):
        counts = torch.tensor(list(islice(cycle(sizes), length)), dtype=torch.long, device="cpu")
        draw = _wander_in_triton if len(starts) and length else _wander_in_torch
        return torch.cat([starts[:, None], draw(numbers, counts.to(starts.device, non_blocking=True), mix(seed))], 1)
    out = _started(starts, length)
    arguments = np.array(sizes, np.int64), as_array(numbers), np.uint64(mix(seed)), as_array(out)
    launch(_wander, count_parts(2 * out.numel()), *arguments)
    return out


def windows(walks: Tensor, offsets: Tensor, missing: int, size: int) -> Tensor:
    """Every run of `size` nodes, walk after walk. Column c is shifted by `offsets[c]`, and -1 becomes `missing`."""
    if not runs_numba(walks):
        return (walks + offsets).masked_fill_(walks < 0, missing).unfold(1, size, 1).reshape(-1, size)
    out = torch.empty((len(walks) * (walks.size(1) - size + 1), size), dtype=torch.long, device="cpu")
    launch(_windows, count_parts(out.numel()), as_array(walks), as_array(offsets), missing, as_array(out))
    return out


def _started(starts: Tensor, length: int) -> Tensor:
    out = torch.empty((len(starts), length + 1), dtype=torch.long, device="cpu")
    out[:, 0] = starts
    return out


def _below_in_torch(count: Tensor, seed: int, numbers: Tensor, turn: Tensor) -> Tensor:
    bits = stream_in_torch(stream_in_torch(seed, numbers), turn) >> 11 & 2**53 - 1
    return (bits.double() * 2.0**-53 * count).long()


def _step_in_torch(nodes: Tensor, numbers: Tensor, indptr: Tensor, indices: Tensor, seed: int, turn: int) -> Tensor:
    if len(indices) == 0:
        return torch.full_like(nodes, -1)
    starts = indptr[nodes.clamp(min=0)]
    degrees = indptr[nodes + 1] - starts
    entries = starts + _below_in_torch(degrees, seed, numbers, torch.full_like(numbers, turn))
    return indices[entries.clamp(max=len(indices) - 1)].long().masked_fill(degrees == 0, -1)


def _wander_in_torch(numbers: Tensor, sizes: Tensor, seed: int) -> Tensor:
    turns = torch.arange(len(sizes), device=sizes.device)
    return _below_in_torch(sizes, seed, numbers[:, None], turns).masked_fill(sizes == 0, -1)


_step_in_triton = guard.Guard("randomness.step", _step_in_torch, examples.walk_step)
_wander_in_triton = guard.Guard("randomness.wander", _wander_in_torch, examples.wander)


@helper
def _below(count: int, state: np.uint64, step: int) -> np.int64:
    return np.int64(np.int64(stream(state, step) >> np.uint64(11)) * 2.0**-53 * count)


@kernel
def _walk(
    indptrs: tuple[np.ndarray, ...],
    columns: tuple[np.ndarray, ...],
    numbers: np.ndarray,
    seed: np.uint64,
    out: np.ndarray,
    part: int,
    parts: int,
) -> None:
    start, stop = even_range(len(out), part, parts)
    states, entries = np.empty(_IN_FLIGHT, np.uint64), np.empty(_IN_FLIGHT, np.int64)
    for first in range(start, stop, _IN_FLIGHT):
        count = min(_IN_FLIGHT, stop - first)
        for i in range(count):
            states[i] = stream(seed, numbers[first + i])
        for step in range(out.shape[1] - 1):
            indptr, indices = indptrs[step % len(indptrs)], columns[step % len(columns)]
            following = indptrs[(step + 1) % len(indptrs)]
            for i in range(count):
                node = out[first + i, step]
                degree = indptr[node + 1] - indptr[node] if node >= 0 else 0
                entries[i] = indptr[node] + _below(degree, states[i], step) if degree else -1
                prefetch(indices, entries[i])
            for i in range(count):
                node = indices[entries[i]] if entries[i] >= 0 else -1
                out[first + i, step + 1] = node
                prefetch(following, node)


@kernel
def _wander(sizes: np.ndarray, numbers: np.ndarray, seed: np.uint64, out: np.ndarray, part: int, parts: int) -> None:
    start, stop = even_range(len(out), part, parts)
    for row in range(start, stop):
        state, turn = stream(seed, numbers[row]), 0
        for step in range(out.shape[1] - 1):
            out[row, step + 1] = _below(sizes[turn], state, step) if sizes[turn] else -1
            turn = 0 if turn + 1 == len(sizes) else turn + 1


@kernel
def _windows(walks: np.ndarray, offsets: np.ndarray, missing: int, out: np.ndarray, part: int, parts: int) -> None:
    start, stop = even_range(len(walks), part, parts)
    size, ids = out.shape[1], np.empty(walks.shape[1], np.int64)
    count = len(ids) - size + 1
    for row in range(start, stop):
        for column in range(len(ids)):
            ids[column] = missing if walks[row, column] < 0 else walks[row, column] + offsets[column]
        for window in range(count):
            for column in range(size):
                out[row * count + window, column] = ids[window + column]
