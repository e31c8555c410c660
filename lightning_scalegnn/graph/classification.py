"""Tells what each attribute runs over, so that a graph in memory and its store agree on it."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import Any

from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import is_sparse, to_edge_index

from lightning_scalegnn.graph.attributes import Attribute, Kind, is_pairs_name, labels_name, offsets_name
from lightning_scalegnn.graph.validation import check_length, length_message
from lightning_scalegnn.graph.values import Sparse, is_ids, length_of

NODE_NAMES = frozenset({"x", "y", "pos", "node_type", "train_mask", "val_mask", "test_mask"})
EDGE_NAMES = frozenset({"edge_weight", "edge_attr", "edge_type"})
_COUNTING_NAMES = ("y", "train_mask", "feat", "tf", "n_id", "node_type", "batch")


def classify(
    values: Mapping[str, object],
    num_nodes: int,
    num_edges: int,
    only: Kind | None,
    nest: Callable[[str, Kind], object],
    data: Data | None = None,
    check: bool = True,
    check_lengths: bool = True,
) -> dict[str, Attribute]:
    """By length, as in PyG. It reads shapes and dtypes but no entries, so `values` may be meta tensors.

    Args:
        only: For one type of a typed graph, what its attributes may run over.
        nest: Makes the value of the pairs or the lists of that name, which takes in their labels or offsets.
        data: Its `__cat_dim__` tells which dim of an attribute to measure.
        check: If off, nothing is refused, and pairs or lists that do not fit are ordinary attributes.
        check_lengths: If off, an attribute is not refused for a length that fits neither the nodes nor the edges.
    """
    nested, inside = {}, set()
    for name, value in values.items():
        offsets = values.get(offsets_name(name))
        are_lists = only is not Kind.EDGE and _is_flat_ids(offsets) and _is_flat_ids(value)
        # Two such names may also be a coincidence.
        is_doubtful = are_lists and (length_of(offsets) != num_nodes or length_of(value) == num_nodes)
        with nullcontext() if check and (check_lengths or not is_doubtful) else suppress(TypeError, ValueError):
            if only is not Kind.NODE and is_pairs_name(name):
                nested[name] = Attribute(Kind.PAIRS, nest(name, Kind.PAIRS))
                inside.add(labels_name(name))
            elif are_lists:
                check_length(offsets_name(name), length_of(offsets), num_nodes, "node")
                nested[name] = Attribute(Kind.LISTS, nest(name, Kind.LISTS))
                inside.add(offsets_name(name))

    cat_dim = (data if isinstance(data, Data) else Data()).__cat_dim__

    def by_length(name: str, value: object) -> Attribute:
        if name == "edge_index" and not isinstance(value, Sparse):  # The adjacency replaces it, at half its size.
            return Attribute(Kind.EDGE_INDEX, None)
        ndim = 0 if isinstance(value, Sparse) else getattr(value, "ndim", 0)
        stated = cat_dim(name, value) if ndim else 0
        dim = stated % ndim if ndim and isinstance(stated, int) else 0
        is_over_nodes = (name == "face" and ndim == 2 and is_ids(value)) or is_matrix(name, value)
        length = None if is_over_nodes else length_of(value, dim)
        fits_nodes = length == num_nodes and only is not Kind.EDGE and (name not in EDGE_NAMES or only is Kind.NODE)
        fits_edges = length == num_edges and only is not Kind.NODE
        # The name settles a graph with as many edges as nodes.
        if fits_edges and (not fits_nodes or "edge" in name or name == "e_id"):
            return Attribute(Kind.EDGE, value, dim)
        attribute = Attribute(Kind.NODE if fits_nodes else Kind.OTHER, value, dim)
        if check and check_lengths and (message := misfit(name, attribute, num_nodes, num_edges, only)):
            raise ValueError(message)
        return attribute

    return {name: nested.get(name) or by_length(name, value) for name, value in values.items() if name not in inside}


def misfit(
    name: str, attribute: Attribute, num_nodes: int, num_edges: int, only: Kind | None, num_graphs: int = 1
) -> str | None:
    """What is wrong with an attribute whose name promises a row for each node or edge. `y` may label whole graphs."""
    length = length_of(attribute.value, attribute.dim) if attribute.kind is Kind.OTHER else None
    if length is None or (name == "y" and length in (1, num_graphs)):
        return None
    if name in NODE_NAMES and only is not Kind.EDGE:
        whole = " A label for the whole graph has one row." if name == "y" else ""
        return length_message(name, length, num_nodes, "node") + whole
    return length_message(name, length, num_edges, "edge") if name in EDGE_NAMES else None


def is_matrix(name: str, value: object) -> bool:
    """As PyG tells a sparse adjacency from sparse features."""
    return isinstance(value, Sparse) and ("adj" in name or "edge_index" in name)


def _is_flat_ids(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 1 and is_ids(value)


def count_nodes(values: Mapping[str, Any], num_edges: int, least: Callable[[], int]) -> int:
    """`least` returns the number of nodes that the edges need."""
    if values.get("num_nodes") is not None:
        return int(values["num_nodes"])
    for name in ("x", "pos"):
        if (count := length_of(values.get(name))) is not None:
            return count
    # Labels and masks may also be those of the edges, or of the whole graph.
    needed = least()
    lengths = (length_of(values.get(name)) for name in _COUNTING_NAMES)
    return next((count for count in lengths if count and count >= needed and count != num_edges), needed)


def edges_of_adj_t(values: Mapping[str, Any], sizes: tuple[int, int] | None) -> tuple[Tensor, Tensor]:
    """The `edge_index` and the entries of a graph's `adj_t`. Without `sizes` it must be square."""
    adj_t = values["adj_t"]
    if "edge_index" in values:
        raise ValueError("The graph has both `edge_index` and `adj_t`. Delete the one that the module does not use.")
    if not is_sparse(adj_t) or (adj_t.size(0), adj_t.size(1)) != (sizes[::-1] if sizes else (adj_t.size(0),) * 2):
        raise TypeError(
            "`adj_t` must be a sparse tensor with a row for each target and a column for each source. Build it with "
            "`ToSparseTensor(layout=torch.sparse_csr)`."
        )
    positions, entries = to_edge_index(adj_t.coalesce() if isinstance(adj_t, Tensor) and adj_t.is_sparse else adj_t)
    return positions.flip(0), entries
