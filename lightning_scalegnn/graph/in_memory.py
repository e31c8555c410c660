"""A PyG `Data`, checked and indexed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.data.storage import BaseStorage
from torch_geometric.utils import is_sparse

from lightning_scalegnn.graph import validation
from lightning_scalegnn.graph.attributes import FEATURES, Attribute, Kind, Lists, labels_name, offsets_name
from lightning_scalegnn.graph.classification import (
    EDGE_NAMES,
    NODE_NAMES,
    classify,
    edges_of_adj_t,
    length_of,
    stated_num_nodes,
)
from lightning_scalegnn.graph.graph import Graph
from lightning_scalegnn.graph.ownership import ids_of, slots_of
from scalegnn_kernels import Csr


class MemoryGraph(Graph):
    """Shares the user's tensors and never writes to them.

    Args:
        data: A `Data`, or one node type's or edge type's store of a `HeteroData`.
        splits: Masks or index lists that replace the graph's own masks.
        check_attributes: Off for a batch from the user's loader, whose `y` may be one label for each graph.
        sizes: For one type of a typed graph, or for pairs, the numbers of its sources and of its targets.
        only: For those, what their attributes may run over.
    """

    def __init__(
        self,
        data: Data | BaseStorage,
        splits: Mapping[str, object] | None = None,
        check_attributes: bool = True,
        sizes: tuple[int, int] | None = None,
        only: Kind | None = None,
    ) -> None:
        self.is_shared = False  # with the host's other ranks
        values = {name: _on_host(name, value) for name, value in data.to_dict().items()}
        if "adj_t" in values:
            edge_index, values["adj_t"] = edges_of_adj_t(values, sizes)
            self.sparse_layout = data.adj_t.layout
        else:
            edge_index = values.get("edge_index", torch.empty(2, 0, dtype=torch.long))
            validation.check_edge_index(edge_index)
            edge_index = edge_index if edge_index.dtype == torch.int32 else edge_index.long()
        sizes = sizes or (_count_nodes(data, values, edge_index),) * 2
        validation.check_ends("edge_index", edge_index, sizes)
        values |= validation.split_masks(splits, sizes[1])

        def nest(name: str, kind: Kind) -> MemoryGraph | Lists:
            if kind is Kind.PAIRS:
                return pairs_graph(name, values[name], values.get(labels_name(name)), sizes)
            return _lists(name, values[name], values[offsets_name(name)])

        self.attributes = classify(values, sizes[1], edge_index.size(1), only, nest, data, check_attributes)
        if "adj_t" in values:
            self.attributes["adj_t"] = Attribute(Kind.ADJACENCY, values["adj_t"])
        for name, (kind, value, _) in self.attributes.items():
            if check_attributes and (name in FEATURES or name == "adj_t") and isinstance(value, Tensor):
                validation.check_finite(name, value, "node" if kind is Kind.NODE else "edge")
        sources, targets = (_slots(count).index_select(0, ends) for ends, count in zip(edge_index, sizes, strict=True))
        super().__init__(*Csr.from_coo(targets, sources, sizes[::-1]))
        # Most graphs have none, which spares each sample a search and, on a GPU, a synchronisation.
        self.has_loops = bool((sources == targets).any())

    def node_rows(self, slots: Tensor) -> Tensor:
        return ids_of(slots, self.num_nodes)

    def edge_rows(self, entries: Tensor) -> Tensor:
        return self.edge_ids[entries]

    def slots_where(self, mask: Tensor) -> Tensor:
        return slots_of(mask.nonzero()[:, 0], self.num_nodes).sort().values


def pairs_graph(name: str, index: Tensor, labels: object, sizes: tuple[int, int]) -> MemoryGraph:
    validation.check_edge_index(index, name)
    validation.check_ends(name, index, sizes)
    if labels is not None:
        validation.check_length(labels_name(name), length_of(labels), index.size(1), "pair")
    return MemoryGraph(Data(edge_index=index, edge_label=labels), sizes=sizes, only=Kind.EDGE)


def _slots(num_nodes: int) -> Tensor:
    slots = slots_of(torch.arange(num_nodes), num_nodes)
    return slots.int() if num_nodes < 2**31 else slots


def _lists(name: str, ids: Tensor, offsets: Tensor) -> Lists:
    bounds = torch.cat([offsets.long(), torch.tensor([len(ids)])])
    validation.check_list_bounds(name, bounds, len(ids))
    return Lists(ids.long(), bounds, int(bounds.diff().max()) if len(offsets) else 0)


def refuse_sparse_tensor(name: str, value: object) -> None:
    if is_sparse(value) and not isinstance(value, Tensor):
        raise TypeError(
            f"`{name}` is a `torch_sparse.SparseTensor`, which cannot be sharded. Use torch's own sparse layout: "
            "`ToSparseTensor(layout=torch.sparse_csr)`, or `adj_t.to_torch_sparse_csr_tensor()`."
        )


def _on_host(name: str, value: object) -> Any:
    refuse_sparse_tensor(name, value)
    if isinstance(value, np.ndarray) and name in NODE_NAMES | EDGE_NAMES | {"edge_index"}:
        raise TypeError(f"`{name}` is a NumPy array, but must be a tensor. Use `torch.from_numpy({name})`.")
    if name != "adj_t" and is_sparse(value):
        raise TypeError(f"`{name}` is a sparse tensor, but only `adj_t` may be. Use `{name}.to_dense()`.")
    return plain_on_host(value) if isinstance(value, Tensor) else value


def plain_on_host(tensor: Tensor) -> Tensor:
    """PyG's `EdgeIndex` and `Index` become the tensors that they wrap."""
    return (tensor.as_tensor() if hasattr(tensor, "as_tensor") else tensor).detach().cpu()


def _count_nodes(data: Data, values: Mapping[str, object], edge_index: Tensor) -> int:
    count = stated_num_nodes(values)
    if count is None and "adj_t" in values:
        count = data.adj_t.size(0)
    if count is None and edge_index.numel():
        count = int(edge_index.max()) + 1
    if count is None or count < 1:
        raise ValueError("The graph has no nodes. Give it features `x`, or set `num_nodes`.")
    return count
