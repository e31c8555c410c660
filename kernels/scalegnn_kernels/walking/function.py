"""Random walks: the checks of its arguments, and the choice of a form for their device."""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.csr import Csr
from scalegnn_kernels.gpu import examples, guard
from scalegnn_kernels.hashing import mix
from scalegnn_kernels.jit import as_array, runs_numba
from scalegnn_kernels.threads import count_parts, launch
from scalegnn_kernels.walking import cpu
from scalegnn_kernels.walking.reference import step_in_torch, wander_in_torch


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
            step = _step_in_triton if len(starts) and matrix.nnz else step_in_torch
            columns.append(step(columns[-1], numbers, matrix.indptr, matrix.indices, seed, turn))
        return torch.stack(columns, 1)
    out = _started(starts, length)
    if len(starts) and not 0 <= int(starts.min()) <= int(starts.max()) < path[0].shape[0]:
        raise IndexError(f"'starts' must be rows of {path[0]}.")
    wide = any(matrix.indices.dtype == torch.int64 for matrix in path)
    indices = tuple(as_array(matrix.indices.long() if wide else matrix.indices) for matrix in path)
    arguments = tuple(as_array(matrix.indptr) for matrix in path), indices, as_array(numbers), np.uint64(mix(seed))
    launch(cpu.walk, count_parts(8 * out.numel()), *arguments, as_array(out))
    return out


def wander(sizes: Sequence[int], starts: Tensor, numbers: Tensor, length: int, seed: int) -> Tensor:
    """The same without edges: step s goes to any of `sizes[s % len(sizes)]` nodes."""
    if not runs_numba(starts):
        counts = torch.tensor(list(islice(cycle(sizes), length)), dtype=torch.long, device="cpu")
        draw = _wander_in_triton if len(starts) and length else wander_in_torch
        return torch.cat([starts[:, None], draw(numbers, counts.to(starts.device, non_blocking=True), mix(seed))], 1)
    out = _started(starts, length)
    arguments = np.array(sizes, np.int64), as_array(numbers), np.uint64(mix(seed)), as_array(out)
    launch(cpu.wander, count_parts(2 * out.numel()), *arguments)
    return out


def windows(walks: Tensor, offsets: Tensor, missing: int, size: int) -> Tensor:
    """Every run of `size` nodes, walk after walk. Column c is shifted by `offsets[c]`, and -1 becomes `missing`."""
    if not runs_numba(walks):
        return (walks + offsets).masked_fill_(walks < 0, missing).unfold(1, size, 1).reshape(-1, size)
    out = torch.empty((len(walks) * (walks.size(1) - size + 1), size), dtype=torch.long, device="cpu")
    launch(cpu.windows, count_parts(out.numel()), as_array(walks), as_array(offsets), missing, as_array(out))
    return out


def _started(starts: Tensor, length: int) -> Tensor:
    out = torch.empty((len(starts), length + 1), dtype=torch.long, device="cpu")
    out[:, 0] = starts
    return out


def _step_example(nodes: Tensor, numbers: Tensor, _: Tensor, indices: Tensor, seed: int, turn: int) -> tuple[Any, ...]:
    return (
        examples.like(range(-1, 7), nodes),
        examples.like(range(8), numbers),
        *examples.pattern(np.random.default_rng(0), indices),
        seed,
        turn,
    )


def _wander_example(numbers: Tensor, sizes: Tensor, seed: int) -> tuple[Any, ...]:
    return examples.like(range(8), numbers), examples.like([5, 0, 1 << 40], sizes), seed


_step_in_triton = guard.Guard("walking.step", step_in_torch, _step_example)
_wander_in_triton = guard.Guard("walking.wander", wander_in_torch, _wander_example)
