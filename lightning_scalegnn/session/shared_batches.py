"""Keeps a replica's own values away from a batch that all replicas evaluate together.

Each rank computes some rows of such a batch for every replica. With ids, masks or factors that differ between the
replicas, the result would be a blend that none of them has asked for.
"""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_scalegnn.comm import Group
from lightning_scalegnn.session import weights
from lightning_scalegnn.tensor import Layout, ShardedTensor, TorchFunction, sharded
from lightning_scalegnn.tensor.narrowing import narrowed
from lightning_scalegnn.tensor.redistribute import ROW_WATCHERS, mixed_batches_error
from lightning_scalegnn.tensor.rules.registry import functions
from lightning_scalegnn.utils.callsite import users_line
from lightning_scalegnn.utils.patching import replaced

_TOLERANCE = 1e-4  # Ranks with other processors may round what they compute from the weights differently.
_NORMS = (F.batch_norm, F.instance_norm)
_INDEXING = (Tensor.__getitem__, Tensor.__setitem__)
# These read only the shape, dtype or device of another tensor.
_LIKE_ANOTHER = {*functions("expand_as reshape_as to type_as view_as")}


class SharedBatchGuard:
    """Compares the ordinary operands of each call on such a batch. It serves a run with several replicas."""

    def __init__(self, everyone: Group) -> None:
        self._everyone = everyone
        self._dispatch = sharded._dispatch
        self._is_inside = False  # a call whose operands have been compared

    @contextmanager
    def watching(self) -> Iterator[None]:
        ROW_WATCHERS.append(self._before_rows)
        try:
            with replaced(sharded, "_dispatch", self._call):
                yield
        finally:
            ROW_WATCHERS.remove(self._before_rows)

    def _is_shared(self, rows: Layout) -> bool:
        return rows.grid.shape.data == 1 and rows.group.size == self._everyone.size and not rows.nodes.is_of_table

    def _before_rows(self, rows: Layout, tensor: Tensor) -> None:
        """Layers and tables lay an ordinary tensor out as the batch's rows without any call of torch's."""
        if not self._is_inside and self._is_shared(rows) and _may_differ(tensor):
            self._require_alike([tensor])

    def _call(self, func: TorchFunction, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._is_inside:
            return self._dispatch(func, args, kwargs)
        operands = list(_leaves([args, [value for name, value in kwargs.items() if name != "out"]]))
        if not any(isinstance(value, ShardedTensor) and self._is_shared(value.rows) for value in operands):
            return self._dispatch(func, args, kwargs)
        self._is_inside = True
        try:
            if any(isinstance(value, ShardedTensor) and value.rows.grid.shape.data > 1 for value in operands):
                return self._on_each_replica(func, args, kwargs)
            self._compare(func, args, operands)
            return self._dispatch(func, args, kwargs)
        finally:
            self._is_inside = False

    def _on_each_replica(self, func: TorchFunction, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """For a call that has a tensor of a replica's own batch too."""
        if func in _LIKE_ANOTHER:
            return self._dispatch(func, args, kwargs)
        written = args[0] if args and sharded.is_in_place(func) else kwargs.get("out")
        if isinstance(written, ShardedTensor) and self._is_shared(written.rows):
            raise mixed_batches_error()
        return self._dispatch(func, *narrowed((args, kwargs)))

    def _compare(self, func: TorchFunction, args: Sequence[Any], operands: list[Any]) -> None:
        if func in _LIKE_ANOTHER:
            return
        if sharded.is_in_place(func) and not isinstance(operands[0], ShardedTensor):
            operands = operands[1:]  # Each rank writes all rows to its own tensor, which may start out `empty`.
        values = list(filter(_may_differ, operands))
        if func in _NORMS and values:  # Running statistics, also of a copy of the model, are rank 0's.
            weights.broadcast(values, self._everyone)
            return
        if func in _INDEXING:
            values += _positions_in(args[1], args[0])
        if values:
            self._require_alike(values)

    @torch.no_grad()
    def _require_alike(self, values: Sequence[object]) -> None:
        checksums, sums, sizes = self._everyone.all_gather_ints(_summary(values)).T
        if np.ptp(checksums) > 0 or np.ptp(sums) > _TOLERANCE * sizes.max():
            raise RuntimeError(
                f"At {users_line()}, ids, a mask or other values that differ between the replicas meet a graph that "
                "all ranks evaluate together, as they do if each replica has the same one. Give every replica the same "
                "values, as with `setup_dataloaders(loader, use_distributed_sampler=False)`, and do not add up their "
                "results. Or first make the graph's tensor whole, with `torch.from_numpy(tensor.cpu().numpy())`."
            )


def _leaves(values: Iterable[object]) -> Iterator[object]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _leaves(value)
        else:
            yield value


def _may_differ(value: object) -> bool:
    """The run keeps parameters alike."""
    if not isinstance(value, Tensor) or isinstance(value, ShardedTensor | nn.Parameter):
        return False
    return value.layout == torch.strided and not value.is_meta


def _positions_in(key: object, indexed: Tensor) -> list[object]:
    """The rows that a key names by a number, a slice, a list or an array."""
    if not isinstance(indexed, ShardedTensor):
        return []
    items = key if isinstance(key, tuple) else (key,)
    item = items[indexed.row_dim] if indexed.row_dim < len(items) else None
    if isinstance(item, np.ndarray):
        return [torch.from_numpy(item.copy())]
    if isinstance(item, slice):
        return [] if item == slice(None) else [item.indices(indexed.rows.length)]
    return [item] if isinstance(item, int | np.integer | list | range) else []


def _summary(values: Sequence[object]) -> np.ndarray:
    """A checksum of what is exact. For floats, a sum that depends on their order, and the size of its rounding."""
    checksum = 0
    total = 0.0
    size = 0.0
    for value in values:
        checksum = zlib.crc32(repr(value.shape if isinstance(value, Tensor) else value).encode(), checksum)
        if not isinstance(value, Tensor):
            continue
        flat = value.flatten()
        if flat.is_floating_point():
            flat = flat.float().nan_to_num(1, 2, 3)
            total += float(flat.dot(torch.linspace(1, 2, len(flat), dtype=flat.dtype, device=flat.device)))
            size += float(flat.norm())
        else:
            checksum = zlib.crc32(flat.cpu().clone().view(torch.uint8).numpy().data, checksum)
    return np.array([checksum, total, size])
