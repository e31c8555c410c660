"""What an adapted layer runs in place of `forward`, `propagate` and `edge_updater`.

Each function takes the layer, the method that it replaces, and that method's arguments. On ordinary tensors it
only calls that method.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

from torch_geometric.nn import MessagePassing, RGCNConv
from torch_geometric.typing import SparseTensor
from torch_geometric.utils import is_torch_sparse_tensor

from lightning_scalegnn.comm import RunContext, Tier
from lightning_scalegnn.layers import catalogue, fused, relations, rescale, watch
from lightning_scalegnn.layers.addons.convs import forward_on_edges, propagate_on_edges, with_sharded_entries
from lightning_scalegnn.layers.call import RETURNED_NONE, LayerCall
from lightning_scalegnn.layers.lowering import Lowering, LoweringChoice
from lightning_scalegnn.layers.messages import start_general
from lightning_scalegnn.layers.sparse import as_sharded_adjacency
from lightning_scalegnn.tensor import Layout, ShardedAdjacency, ShardedTensor
from lightning_scalegnn.tensor.narrowing import narrowed
from lightning_scalegnn.tensor.sparse_tensor import layout_of_entries

Method = Callable[..., object]
_NOTHING = nullcontext()


@cache
def _argument_names(method: Method, by_position: int, *by_name: str) -> list[str]:
    """It raises Python's own error for a call that does not fit."""
    return list(inspect.signature(method).bind(*range(1 + by_position), **dict.fromkeys(by_name)).arguments)[1:]


def replacements() -> dict[str, Method]:
    """Those for one layer, by the name of the method."""
    return {
        "forward": partial(forward, LoweringChoice("forward")),
        "propagate": partial(propagate, LoweringChoice("propagate")),
        "edge_updater": edge_updater,
    }


def forward(choice: LoweringChoice, layer: MessagePassing, plain: Method, /, *args: object, **kwargs: object) -> object:
    if not getattr(layer, "cached", False):
        return _forward(choice, layer, plain, args, kwargs)
    with _uncached(layer):
        return _forward(choice, layer, plain, args, kwargs)


def _forward(
    choice: LoweringChoice, layer: MessagePassing, plain: Method, args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    if (like := _layout_among(*args, *kwargs.values())) is None:
        return plain(*args, **kwargs)
    if like.grid.world.ledger.replica is not None:  # There are several replicas.
        args, kwargs = narrowed((args, kwargs))
        like = _layout_among(*args, *kwargs.values()) or like
    if rescale.edge_factor(like) is not None and (hops := catalogue.hops(layer)) > 1:
        reason = f"it makes {hops} hops, and the estimate is unbiased for one hop only"
        raise rescale.refuse(type(layer).__name__, reason)
    with _TierRecord(layer, like.grid.run):
        for lowering in choice.lowerings(layer):
            names = _argument_names(catalogue.method(layer, "forward"), len(args), *kwargs)
            arguments = forward_on_edges(layer, dict(zip(names, args, strict=False)) | kwargs, like)
            if (out := _lowered(lowering, LayerCall(layer, plain, arguments, like))) is not None:
                return out
        with relations.without_segment_matmul() if isinstance(layer, RGCNConv) else _NOTHING:
            return plain(*args, **kwargs)


def propagate(
    choice: LoweringChoice, layer: MessagePassing, plain: Method, /, edge_index: Any, *args: object, **kwargs: Any
) -> object:
    if isinstance(edge_index, fused.Operator):
        return edge_index(kwargs["x"], layer.node_dim % kwargs["x"].ndim)
    if (like := _layout_among(edge_index, *kwargs.values())) is None:
        return plain(edge_index, *args, **kwargs)
    if like.grid.world.ledger.replica is not None:
        edge_index, kwargs = narrowed((edge_index, kwargs))
        like = _layout_among(edge_index, *kwargs.values()) or like
    with _TierRecord(layer, like.grid.run):
        if is_torch_sparse_tensor(edge_index) and catalogue.has_stock(layer, "propagate"):
            return _propagate_sparse(layer, as_sharded_adjacency(edge_index, like), kwargs)
        arguments: dict[str, Any] | None = kwargs | {"edge_index": edge_index}
        is_matrix = isinstance(edge_index, SparseTensor)
        if is_matrix:
            edge_index = with_sharded_entries(edge_index, like)
            arguments = propagate_on_edges(layer, edge_index, kwargs, like)
        if not args and arguments is not None:
            call = LayerCall(layer, plain, arguments, like)
            for lowering in choice.lowerings(layer):
                if (out := _lowered(lowering, call)) is not None:
                    return None if out is RETURNED_NONE else out
        if not (is_matrix and layer.fuse):  # Its product notes its own tier.
            start_general(layer, like)
        return plain(edge_index, *args, **kwargs)


def edge_updater(layer: MessagePassing, plain: Method, edge_index: Any, *args: object, **kwargs: object) -> object:
    like = _layout_among(edge_index, *kwargs.values())
    if like is not None and isinstance(edge_index, SparseTensor):
        edge_index = with_sharded_entries(edge_index, like)
    if like is None or not (is_torch_sparse_tensor(edge_index) and catalogue.has_stock(layer, "edge_updater")):
        return plain(edge_index, *args, **kwargs)
    adj_t = as_sharded_adjacency(edge_index, like)
    return MessagePassing.edge_updater(layer, adj_t.edge_index, **_with_entries(layer, adj_t, kwargs))


def _lowered(lowering: Lowering, call: LayerCall) -> object:
    if watch.current is None or lowering.op == "edgewise":
        return lowering.lower(call)
    return watch.current.fused(lowering.lower, call)


def _layout_among(*values: object) -> Layout | None:
    for value in values:
        if isinstance(value, ShardedAdjacency):
            return value.edge_index.rows
        if isinstance(value, ShardedTensor):
            return value.rows
        if isinstance(value, SparseTensor) and (rows := layout_of_entries(value)) is not None:
            return rows
        items = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
        if items and (rows := _layout_among(*items)) is not None:
            return rows
    return None


@contextmanager
def _uncached(layer: MessagePassing) -> Iterator[None]:
    """With `cached=True`, a layer would keep one batch's edges for the next."""

    def clear() -> None:
        vars(layer).update({name: None for name in vars(layer) if name.startswith("_cached_")})

    clear()
    try:
        yield
    finally:
        clear()


class _TierRecord:
    """Around a layer's call. Its tier is the costliest that anything inside its calls took."""

    def __init__(self, layer: MessagePassing, run: RunContext) -> None:
        self._layer = layer
        self._run = run

    def __enter__(self) -> None:
        self._outer = self._run.tiers_taken
        self._run.tiers_taken = set()
        self._run.layers_called.append(self._layer)

    def __exit__(self, error: type | None, *_: object) -> None:
        run = self._run
        tier = max(run.tiers_taken, default=Tier.GENERAL)
        if error is None and tier > run.layer_tiers.get(self._layer, 0):
            run.layer_tiers[self._layer] = tier
        run.tiers_taken |= self._outer


def _propagate_sparse(layer: MessagePassing, adj_t: ShardedAdjacency, kwargs: dict[str, object]) -> object:
    if watch.current is not None:
        watch.current.mark_edges(adj_t)
    kwargs = _with_entries(layer, adj_t, kwargs)
    if not layer.fuse or layer.explain:
        start_general(layer, adj_t.edge_index.rows)
        return MessagePassing.propagate(layer, adj_t.edge_index, **kwargs)

    def arguments_of(method: str) -> dict[str, object]:
        return {name: kwargs[name] for name in layer.inspector.get_param_names(method) if name in kwargs}

    out = layer.message_and_aggregate(adj_t, **arguments_of("message_and_aggregate"))
    return layer.update(out, **arguments_of("update"))


def _with_entries(layer: MessagePassing, adj_t: ShardedAdjacency, kwargs: dict[str, object]) -> dict[str, object]:
    """PyG offers a sparse matrix's entries to `message` under these names."""
    entries = adj_t.entries
    offered = {"edge_weight": entries, "edge_type": entries, "edge_attr": entries if entries.ndim > 1 else None}
    missing = {name: value for name, value in offered.items() if kwargs.get(name) is None}
    return kwargs | missing | {"size": layer._check_input(adj_t, None)}
