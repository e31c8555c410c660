"""A PyG `Data`, checked and indexed."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import is_sparse, is_torch_sparse_tensor, to_edge_index

from lightning_scalegnn.graph import validation
from lightning_scalegnn.graph.attributes import Attribute, Kind, is_pairs_name, labels_name, offsets_name
from lightning_scalegnn.graph.graph import Graph
from lightning_scalegnn.graph.ownership import ids_of, slots_of
from scalegnn_kernels import Csr

_NODE_NAMES = frozenset({"x", "y", "pos", "node_type", "train_mask", "val_mask", "test_mask"})
_EDGE_NAMES = frozenset({"edge_weight", "edge_attr", "edge_type"})
_FEATURE_NAMES = frozenset({"x", "pos", "edge_weight", "edge_attr", "adj_t"})


class MemoryGraph(Graph):
    """Shares the user's tensors and never writes to them.

    Args:
        data: A `Data`, or one node type's or edge type's store of a `HeteroData`.
        splits: Masks or index lists that replace the graph's own masks.
        check_attributes: Off for a batch from the user's loader, whose `y` may be one label for each graph.
        sizes: For a part of a larger graph, the numbers of its sources and of its targets.
        only: For such a part, what its attributes may run over.
    """

    def __init__(
        self,
        data: Any,
        splits: Mapping[str, Any] | None = None,
        check_attributes: bool = True,
        sizes: tuple[int, int] | None = None,
        only: Kind | None = None,
    ) -> None:
        self.is_shared, self._only = False, only  # shared with the host's other ranks
        values = {name: _on_host(name, value) for name, value in data.to_dict().items()}
        edge_index, self.sparse_layout = _edges(values, sizes)
        sizes = sizes or (_count_nodes(data, values, edge_index),) * 2
        (self.num_sources, self.num_nodes), self.num_edges = sizes, edge_index.size(1)
        validation.check_ends("edge_index", edge_index, sizes)
        values |= validation.split_masks(splits, self.num_nodes)
        nested = self._nested(values, sizes, check_attributes)
        inside = {
            labels_name(name) if kind is Kind.PAIRS else offsets_name(name) for name, (kind, *_) in nested.items()
        }
        self.attributes = {
            name: nested.get(name) or self._classify(data, name, value)
            for name, value in values.items()
            if name not in inside
        }
        if check_attributes:
            self._check_attributes()
        sources, targets = (_slots(count).index_select(0, ends) for ends, count in zip(edge_index, sizes, strict=True))
        super().__init__(*Csr.from_coo(targets, sources, sizes[::-1]))
        # Most graphs have none, which spares each sample a search and, on a GPU, a synchronisation.
        self.has_loops = bool((sources == targets).any())

    def _nested(self, values: dict[str, Any], sizes: tuple[int, int], is_checked: bool) -> dict[str, Attribute]:
        """The pairs and the lists. Unchecked, those that do not fit are ordinary attributes."""
        nested = {}
        for name, value in values.items():
            with nullcontext() if is_checked else suppress(TypeError, ValueError):
                if is_pairs_name(name) and self._only is not Kind.NODE:
                    nested[name] = Attribute(Kind.PAIRS, pairs_graph(name, value, values.get(labels_name(name)), sizes))
                elif offsets_name(name) in values and self._only is not Kind.EDGE:
                    lists = validation.as_lists(name, value, values[offsets_name(name)], self.num_nodes)
                    nested |= {} if lists is None else {name: Attribute(Kind.LISTS, lists)}
        return nested

    def node_rows(self, slots: Tensor) -> Tensor:
        return ids_of(slots, self.num_nodes)

    def edge_rows(self, entries: Tensor) -> Tensor:
        return self.edge_ids[entries]

    def slots_where(self, mask: Tensor) -> Tensor:
        return slots_of(mask.nonzero()[:, 0], self.num_nodes).sort().values

    def _classify(self, data: Data, name: str, value: Any) -> Attribute:
        """By length, as in PyG; the name settles a graph with as many edges as nodes."""
        if name in ("edge_index", "adj_t"):  # The adjacency replaces `edge_index`, at half its size.
            return Attribute(Kind(name), value if name == "adj_t" else None)
        owner = data if isinstance(data, Data) else Data()
        dim = (owner.__cat_dim__(name, value) or 0) % value.ndim if getattr(value, "ndim", 0) else 0
        length = _length(value, dim)
        if self._only is not None:
            count = self.num_nodes if self._only is Kind.NODE else self.num_edges
            return Attribute(self._only if length == count else Kind.OTHER, value, dim)
        if length == self.num_edges and (length != self.num_nodes or "edge" in name or name == "e_id"):
            return Attribute(Kind.EDGE, value, dim)
        return Attribute(Kind.NODE if length == self.num_nodes else Kind.OTHER, value, dim)

    def _check_attributes(self) -> None:
        for name, (kind, value, dim) in self.attributes.items():
            is_of_nodes = name in _NODE_NAMES or (name.endswith("_mask") and kind is Kind.OTHER and "edge" not in name)
            if is_of_nodes and self._only is not Kind.EDGE and kind is not Kind.LISTS:
                validation.check_length(name, _length(value, dim), self.num_nodes, "node")
            if name in _EDGE_NAMES:
                validation.check_length(name, _length(value, dim), self.num_edges, "edge")
            if name in _FEATURE_NAMES and isinstance(value, Tensor):
                validation.check_finite(name, value, "node" if kind is Kind.NODE else "edge")


def pairs_graph(name: str, index: Any, labels: Any, sizes: tuple[int, int]) -> MemoryGraph:
    validation.check_edge_index(index, name)
    validation.check_ends(name, index, sizes)
    if labels is not None:
        validation.check_length(labels_name(name), _length(labels, 0), index.size(1), "pair")
    return MemoryGraph(Data(edge_index=index, edge_label=labels), sizes=sizes, only=Kind.EDGE)


def _slots(num_nodes: int) -> Tensor:
    slots = slots_of(torch.arange(num_nodes), num_nodes)
    return slots.int() if num_nodes < 2**31 else slots


def _length(value: Any, dim: int) -> int | None:
    if isinstance(value, Tensor | np.ndarray):
        return value.shape[dim] if value.ndim else None
    return len(value) if isinstance(value, list | tuple) else None


def refuse_sparse_tensor(name: str, value: Any) -> None:
    if is_sparse(value) and not isinstance(value, Tensor):
        raise TypeError(
            f"`{name}` is a `torch_sparse.SparseTensor`, which cannot be sharded. Use torch's own sparse layout: "
            "`ToSparseTensor(layout=torch.sparse_csr)`, or `adj_t.to_torch_sparse_csr_tensor()`."
        )


def _on_host(name: str, value: Any) -> Any:
    refuse_sparse_tensor(name, value)
    if isinstance(value, np.ndarray) and name in _NODE_NAMES | _EDGE_NAMES | {"edge_index"}:
        raise TypeError(f"`{name}` is a NumPy array, but must be a tensor. Use `torch.from_numpy({name})`.")
    if not isinstance(value, Tensor):
        return value
    if name != "adj_t" and is_sparse(value):
        raise TypeError(f"`{name}` is a sparse tensor, but only `adj_t` may be. Use `{name}.to_dense()`.")
    return (value.as_tensor() if hasattr(value, "as_tensor") else value).detach().cpu()


def _edges(values: dict[str, Any], sizes: tuple[int, int] | None) -> tuple[Tensor, torch.layout]:
    """The edges as (source, target) ids. A sparse `adj_t` in `values` is replaced by its entries."""
    if "adj_t" in values:
        adj_t = values["adj_t"]
        if "edge_index" in values:
            raise ValueError(
                "The graph has both `edge_index` and `adj_t`. Delete the one that the module does not use."
            )
        if not is_torch_sparse_tensor(adj_t) or adj_t.shape[:2] != (sizes[::-1] if sizes else (adj_t.size(0),) * 2):
            raise TypeError(
                "`adj_t` must be a sparse tensor with a row for each target and a column for each source. Build it "
                "with `ToSparseTensor(layout=torch.sparse_csr)`."
            )
        entries, values["adj_t"] = to_edge_index(adj_t.coalesce() if adj_t.is_sparse else adj_t)
        return entries.flip(0), adj_t.layout
    edge_index = values.get("edge_index", torch.empty(2, 0, dtype=torch.long))
    validation.check_edge_index(edge_index)
    return edge_index if edge_index.dtype == torch.int32 else edge_index.long(), torch.strided


def _count_nodes(data: Data, values: Mapping[str, Any], edge_index: Tensor) -> int:
    sized = [values[name] for name in ("x", "pos", "y", "train_mask") if getattr(values.get(name), "ndim", 0)]
    if values.get("num_nodes") is not None:
        count = int(values["num_nodes"])
    elif sized:
        count = len(sized[0])
    elif "adj_t" in values:
        count = data.adj_t.size(0)
    else:
        count = int(edge_index.max()) + 1 if edge_index.numel() else 0
    if count < 1:
        raise ValueError("The graph has no nodes. Give it features `x`, or set `num_nodes`.")
    return count
