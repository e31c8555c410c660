"""The calls of PyG's layers in which a `SparseTensor` means just what its edges do, so that they can be lowered."""

from typing import Any

from torch_geometric.nn import FastRGCNConv, GCNConv, MessagePassing
from torch_geometric.typing import SparseTensor

from lightning_scalegnn.layers import catalogue
from lightning_scalegnn.layers.addons.sparse import entries_as_edges
from lightning_scalegnn.tensor import Layout
from lightning_scalegnn.tensor.sparse_tensor import layout_of_entries, sparse_tensor

_NAMES_OF_VALUES = {"edge_weight", "edge_attr", "edge_type"}  # under which PyG offers them to `message`
_OF_THE_MATRIX = {"adj_t", "edge_index", "ptr"}  # which a layer gets differently for an edge list
_BY_INDEX = (MessagePassing.aggregate, FastRGCNConv.aggregate)  # They need no pointers.


def with_sharded_entries(matrix: SparseTensor, like: Layout) -> SparseTensor:
    if layout_of_entries(matrix) is not None:
        return matrix
    return sparse_tensor(entries_as_edges(matrix, like), matrix.storage.value(), matrix.sparse_sizes())


def forward_on_edges(layer: MessagePassing, arguments: dict[str, Any], like: Layout) -> dict[str, Any]:
    """The arguments of `forward`, with an edge list in the matrix's place where that gives the same result."""
    matrix = arguments.get("edge_index")
    if not isinstance(matrix, SparseTensor) or layer.flow != "source_to_target" or matrix.has_value():
        return arguments
    x = arguments.get("x")
    is_square = getattr(x, "ndim", 0) == 2 and matrix.sparse_sizes() == (len(x), len(x))  # type: ignore[arg-type]
    has_options = any(value is not None for name, value in arguments.items() if name not in ("x", "edge_index"))
    is_gcn = catalogue.method(layer, "forward") is GCNConv.forward and not layer.improved
    if not is_square or has_options or not (is_gcn or catalogue.is_stock_attention(layer)):
        return arguments
    return arguments | {"edge_index": entries_as_edges(matrix, like)}


def propagate_on_edges(
    layer: MessagePassing, matrix: SparseTensor, arguments: dict[str, Any], like: Layout
) -> dict[str, Any] | None:
    """The arguments of `propagate` for the matrix's edges, or `None` if the layer could tell the difference."""
    if layer.fuse or layer.flow != "source_to_target" or catalogue.method(layer, "aggregate") not in _BY_INDEX:
        return None
    if _OF_THE_MATRIX & set(layer.inspector.get_flat_param_names(["message", "update"])):
        return None
    arguments = arguments | {"size": matrix.sparse_sizes()[::-1]}
    names = _NAMES_OF_VALUES & set(layer._user_args)
    value = matrix.storage.value()
    if value is not None and any(arguments.get(name) is None for name in names):
        if len(names) > 1 or (names == {"edge_attr"} and value.ndim == 1):
            return None  # PyG's compiled and plain `propagate` differ here.
        arguments[names.pop()] = value
    return arguments | {"edge_index": entries_as_edges(matrix, like)}
