"""Attributes that cannot follow a sample. A batch may carry them, and a step that would go wrong with one is told."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_scalegnn.batch.indexing import Lookup, lookups
from lightning_scalegnn.tensor import ShardedTensor, TorchFunction
from lightning_scalegnn.tensor.rules.convert import METADATA
from lightning_scalegnn.tensor.rules.registry import functions
from lightning_scalegnn.utils.callsite import callsite

# What is done to every attribute when a batch is described, copied or moved.
_DESCRIBING = frozenset(functions(f"{METADATA} grad grad_fn is_leaf requires_grad"))
MOVING = frozenset(
    functions("__deepcopy__ clone contiguous cpu cuda detach detach_ pin_memory record_stream share_memory_ to")
)
REARRANGING = MOVING | frozenset(
    functions("""
        __getitem__ T broadcast_to cat chunk concat data expand expand_as flatten flip index_select int long narrow
        permute repeat repeat_interleave reshape roll select split squeeze stack t transpose unbind unsqueeze view
    """)
)
_SORTING = frozenset(functions("sort unique"))  # Only their first result holds ids.


class Unusable(Tensor):
    """Has an attribute's shape but no values. Reading it raises `message`."""

    outranks_sharded = True
    message: str

    @staticmethod
    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, message: str) -> Self:
        self: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        self.message = message
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Unusable({self.message!r})"

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return Unusable, (tuple(self.shape), self.dtype, self.message)

    @classmethod
    def __torch_function__(cls, func: TorchFunction, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        if func in _DESCRIBING:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if func in MOVING and isinstance(args[0], cls):
            return args[0]
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: TorchFunction, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        found = [leaf.message for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Unusable)]
        raise ValueError(found[0] if found else "This attribute of the graph cannot follow a sample.")


class GraphRows(Tensor):
    """May have a row for each node, in the graph's order, in a batch that has all nodes in another.

    No shape would show the difference, so it serves only to be indexed by ids.
    """

    outranks_sharded = True
    plain: Tensor
    attribute: str

    @classmethod
    def of(cls, plain: Tensor, attribute: str) -> "GraphRows":
        self: Any = plain.as_subclass(cls)
        self.plain, self.attribute = plain, attribute
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.plain)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return GraphRows.of, (self.plain, self.attribute)

    @classmethod
    def __torch_function__(cls, func: TorchFunction, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, GraphRows))
        indices = [lookup.at for lookup in lookups(func, args, kwargs) if lookup.target is self]
        is_by_ids = any(getattr(index, "dtype", None) not in (torch.bool, np.dtype(bool)) for index in indices)
        if not (is_by_ids or func in _DESCRIBING or func in MOVING):
            raise ValueError(
                f"At {callsite()}, `{self.attribute}` is read. With shape {list(self.plain.shape)} it may have a row "
                "for each node, and it stays in the graph's order, while this batch has its seeds first. Index it with "
                "`batch.n_id`, or make it an attribute of its own with the nodes in dim 0."
            )
        args, kwargs = tree_map_only(GraphRows, lambda rows: rows.plain, (args, kwargs))
        result = func(*args, **kwargs)
        return cls.of(result, self.attribute) if func in MOVING and isinstance(result, Tensor) else result


class Renumbered(NamedTuple):
    """The rows of a batch that are not numbered as in the graph."""

    node_counts: Collection[int]
    edge_counts: Collection[int]
    is_sharded: bool  # Then an ordinary tensor that is as long as the graph is in the graph's order.
    has_all_nodes: bool

    def are_indexed_by(self, lookup: Lookup) -> bool:
        target, dim, _ = lookup
        if isinstance(target, torch.nn.Parameter | GraphIds):
            return False
        if target.size(dim) in self.edge_counts:
            return True
        if isinstance(target, ShardedTensor):
            return dim == target.row_dim and target.size(dim) in self.node_counts
        return dim == 0 and len(target) in self.node_counts and not (self.has_all_nodes and self.is_sharded)


def refusal(attribute: str) -> ValueError:
    return ValueError(
        f"`{attribute}` indexes this batch's rows, but holds the whole graph's ids, and a sample or `seeds_first` "
        "numbers its rows anew. Make it a boolean mask, which follows the sample. For a split, pass it as "
        "`input_train_nodes` (or `input_val_nodes`, `input_test_nodes`) and use `batch.train_mask`. Pairs of nodes "
        "follow under a name that ends in `_edge_label_index`."
    )


class GraphIdList(list[int]):
    """As `GraphIds`, but only a sharded tensor can tell that it is indexed by this."""

    attribute: str


class GraphIdArray(np.ndarray):
    """The same for an array. What is derived from it has no `attribute`."""

    attribute: str


class GraphIds(Tensor):
    """Whole numbers that arrive whole, and may be ids of the graph's nodes. They serve for anything, such as
    `torch.isin(batch.n_id, ids)` or a table's lookup, except to index rows that the batch has renumbered.
    """

    outranks_sharded = True
    plain: Tensor
    attribute: str
    renumbered: Renumbered

    @classmethod
    def of(cls, plain: Tensor, attribute: str, renumbered: Renumbered) -> "GraphIds":
        self: Any = plain.as_subclass(cls)
        self.plain, self.attribute, self.renumbered = plain, attribute, renumbered
        return self

    @classmethod
    def __torch_function__(cls, func: TorchFunction, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for lookup in lookups(func, args, kwargs):
            if isinstance(lookup.at, GraphIds) and lookup.at.renumbered.are_indexed_by(lookup):
                raise refusal(lookup.at.attribute)
        source = next((leaf for leaf in tree_leaves(args[:1]) if isinstance(leaf, GraphIds)), None)
        args, kwargs = tree_map_only(GraphIds, lambda ids: ids.plain, (args, kwargs))
        result = func(*args, **kwargs)
        if source is None or (func not in REARRANGING and func not in _SORTING):
            return result

        def marked(part: Tensor) -> Tensor:
            is_ids = type(part) is Tensor and not part.is_floating_point() and part.dtype != torch.bool
            return cls.of(part, source.attribute, source.renumbered) if is_ids else part

        if func in _SORTING and isinstance(result, tuple):
            return type(result)([marked(result[0]), *result[1:]])
        return tree_map_only(Tensor, marked, result)
