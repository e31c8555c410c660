"""PyTorch Frame's rows as sharded tensors. Its classes are known by their names, since it is no dependency."""

import copy
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lightning_scalegnn.tensor import Layout
from lightning_scalegnn.tensor.rules.bags import pooled_by_rows
from lightning_scalegnn.tensor.sharded import outside_inference_mode

_FRAME = "TensorFrame"
_EMBEDDINGS = "MultiEmbeddingTensor"
_LISTS = "MultiNestedTensor"
_ALL_BUT_THE_LAST = slice(None, -1)


def has_sharded_form(value: Any) -> bool:
    """Whether it is a frame, or one of the two classes in which a frame holds columns of varying width."""
    name = type(value).__name__
    if name == _FRAME:
        return hasattr(value, "feat_dict")
    return name in (_EMBEDDINGS, _LISTS) and hasattr(value, "offset") and value.values.numel() > 0


def sharded_frame(value: Any, rows: Layout, split: Callable[[Tensor], Tensor], select: Callable[[Any], Any]) -> Any:
    """A frame, or a part of one, with the rows of a batch.

    Args:
        split: From a dense tensor to the sharded one of those rows.
        select: From any part to a copy with all those rows, on the device.
    """
    if isinstance(value, Tensor):
        return split(value)
    if isinstance(value, dict):
        return {key: sharded_frame(part, rows, split, select) for key, part in value.items()}
    if value is None:
        return None
    name = type(value).__name__
    if name == _FRAME:
        features = sharded_frame(value.feat_dict, rows, split, select)
        targets = sharded_frame(value.y, rows, split, select)
        names = copy.deepcopy(value.col_names_dict)
        return type(value)(features, names, targets, None if features else rows.length)
    if name == _EMBEDDINGS and has_sharded_form(value):
        out = copy.copy(value)
        out.values = split(value.values)
        out.offset = value.offset.to(out.values.device, copy=True)
        out.num_rows = rows.length
        return out
    out = select(value)
    if name == _LISTS:
        if not hasattr(out, "batch_rows"):
            out.__class__ = _pooled_by_rows(out.__class__)
        out.batch_rows = rows
    return out


class _Offsets(Tensor):
    """Where each list of a column starts. It is ordinary, but `embedding_bag` with it pools only this rank's lists."""

    batch_rows: Layout

    @classmethod
    def of(cls, offsets: Tensor, rows: Layout) -> Tensor:
        out = offsets.as_subclass(cls)
        out.batch_rows = rows
        return out

    @classmethod
    def __torch_function__(cls, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            plain, options = tree_map_only(cls, lambda offsets: offsets.as_subclass(Tensor), (args, kwargs or {}))
        are_ordinary = all(issubclass(cls, kind) for kind in types)
        if func is F.embedding_bag and are_ordinary and isinstance(offsets := kwargs["offsets"], cls):
            with outside_inference_mode():
                if (pooled := pooled_by_rows(offsets.batch_rows, plain[0], plain[1], options)) is not None:
                    return pooled
        out = func(*plain, **options)
        if func is Tensor.__getitem__ and isinstance(args[1], slice) and args[1] == _ALL_BUT_THE_LAST:
            return cls.of(out, args[0].batch_rows)
        return out


@cache
def _pooled_by_rows(kind: Any) -> type:
    """A `MultiNestedTensor` whose columns have such offsets. Its ids stay whole, as its methods count along them."""

    class Lists(kind):
        batch_rows: Layout

        def select(self, index: object, dim: int) -> Any:
            out = super().select(index, dim)
            if dim == 1 and isinstance(index, int):
                out.offset = _Offsets.of(out.offset, self.batch_rows)
            return out

        def clone(self) -> Any:
            return kind(self.num_rows, self.num_cols, self.values.clone(), self.offset.clone())

        def __copy__(self) -> Any:
            out: Any = object.__new__(Lists)
            out.__dict__.update(vars(self))
            return out

        def __reduce_ex__(self, protocol: object) -> Any:
            return kind, (self.num_rows, self.num_cols, self.values, self.offset)

    Lists.__name__ = kind.__name__
    return Lists
