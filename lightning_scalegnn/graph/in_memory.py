"""A PyG `Data`, checked and indexed."""

import zlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.data.storage import BaseStorage
from torch_geometric.typing import SparseTensor
from torch_geometric.utils import is_sparse

from lightning_scalegnn.graph import validation
from lightning_scalegnn.graph.attributes import Attribute, Kind, Lists, labels_name, offsets_name
from lightning_scalegnn.graph.classification import classify, count_nodes, edges_of_adj_t, is_matrix
from lightning_scalegnn.graph.graph import Graph
from lightning_scalegnn.graph.ownership import slots_of
from lightning_scalegnn.graph.pairs import nest_pair_attributes
from lightning_scalegnn.graph.values import AddOnSparse, Sparse, is_ids, length_of
from lightning_scalegnn.utils.memory import as_bytes
from scalegnn_kernels import Csr

_ADJACENCY_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
_PROBED_ROWS = 16


@dataclass
class LastSeen:
    """What runs have read of an attribute. Copies of it outlive a run, so the next one must know if it has changed."""

    checksums: list[int] | None = None
    changes: int = 0  # that a run found when it began


class MemoryGraph(Graph):
    """Shares the user's tensors and never writes to them.

    Args:
        data: A `Data`, or one node type's or edge type's store of a `HeteroData`.
        splits: Masks or index lists that replace the graph's own masks.
        check_attributes: Off for a batch from the user's loader, whose pairs and lists need not fit its nodes.
        sizes: For one type of a typed graph, or for pairs, the numbers of its sources and of its targets.
        only: For those, what their attributes may run over.
        earlier: A graph of the very same edges, which then need not be sorted again.
    """

    has_rows_by_id = True

    def __init__(
        self,
        data: Data | BaseStorage,
        splits: Mapping[str, object] | None = None,
        check_attributes: bool = True,
        sizes: tuple[int, int] | None = None,
        only: Kind | None = None,
        earlier: Graph | None = None,
    ) -> None:
        self.is_shared = False  # with the host's other ranks
        self.last_seen: defaultdict[str, LastSeen] = defaultdict(LastSeen)
        values = {name: _on_host(value) for name, value in data.to_dict().items()}
        has_edge_index = "edge_index" in values and not isinstance(values["edge_index"], Sparse)
        adj_t: Any = None if has_edge_index else values.get("adj_t")
        is_adjacency = _fits(adj_t, sizes)
        if is_adjacency:
            edge_index, values["adj_t"] = _edges_of(adj_t, sizes)
            self.sparse_layout = adj_t.layout
        else:
            edge_index = values["edge_index"] if has_edge_index else torch.empty(2, 0, dtype=torch.long)
            validation.check_edge_index(edge_index)
            edge_index = edge_index if edge_index.dtype == torch.int32 else edge_index.long()
        sizes = sizes or (_count_nodes(data.to_dict(), values, edge_index),) * 2
        validation.check_ends("edge_index", edge_index, sizes)
        values |= validation.split_masks(splits, sizes[1])

        def nest(name: str, kind: Kind) -> MemoryGraph | Lists:
            if kind is Kind.PAIRS:
                return pairs_graph(name, values[name], values.get(labels_name(name)), sizes)
            return _lists(name, values[name], values[offsets_name(name)])

        self.attributes = classify(values, sizes[1], edge_index.size(1), only, nest, data, check_attributes, False)
        for name, value in values.items():
            if name == "adj_t" and is_adjacency:
                self.attributes[name] = Attribute(Kind.ADJACENCY, value)
            elif only is not Kind.NODE and is_matrix(name, value) and _fits(value, sizes):
                given = data[name] if isinstance(value, AddOnSparse) else value.tensor
                matrix = MemoryGraph(Data(adj_t=given), sizes=sizes, only=Kind.EDGE)
                self.attributes[name] = Attribute(Kind.MATRIX, matrix)
            elif isinstance(value, AddOnSparse):
                raise _unfit_sparse_tensor(name, value)
        if earlier is not None and earlier.adjacency.shape == sizes[::-1]:
            super().__init__(earlier.adjacency, earlier.edge_ids)
            self.has_loops = earlier.has_loops
        else:
            sources, targets = (_slots(n).index_select(0, ends) for ends, n in zip(edge_index, sizes, strict=True))
            super().__init__(*Csr.from_coo(targets, sources, sizes[::-1]))
            # Most graphs have none, which spares each sample a search and, on a GPU, a synchronisation.
            self.has_loops = bool((sources == targets).any())
        nest_pair_attributes(self, is_as_given=True)

    def edge_rows(self, entries: Tensor) -> Tensor:
        return self.edge_ids.index_select(0, entries)

    def version_of(self, name: str) -> int:
        """No counter sees a write through `.data` or NumPy, so a few rows are read too."""
        _, value, dim = self.attributes[name]
        probed = value.movedim(dim, 0)[:: max(1, value.size(dim) // _PROBED_ROWS)]
        counted = 0 if value.is_inference() else value._version
        return zlib.crc32(as_bytes(probed).data, counted + self.last_seen[name].changes)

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


def _unfit_sparse_tensor(name: str, value: Sparse) -> TypeError:
    return TypeError(
        f"`{name}` is a `torch_sparse.SparseTensor` of shape {list(value.shape)}. Only an adjacency can be one: it has "
        f"`adj` in its name, a row for each target and a column for each source. "
        f"Pass `{name}.to_torch_sparse_csr_tensor()`."
    )


def _edges_of(adj_t: Sparse, sizes: tuple[int, int] | None) -> tuple[Tensor, Tensor]:
    if isinstance(adj_t, AddOnSparse):
        return adj_t.edge_index, adj_t.entries
    return edges_of_adj_t({"adj_t": adj_t.tensor}, sizes)


def _on_host(value: object) -> Any:
    if isinstance(value, SparseTensor):
        return AddOnSparse(value)
    if not isinstance(value, Tensor):
        return value
    return Sparse(plain_on_host(value)) if value.layout != torch.strided else plain_on_host(value)


def _fits(matrix: object, sizes: tuple[int, int] | None) -> bool:
    """Whether it has a row for each target and a column for each source. Without `sizes`, whether it is square."""
    if not isinstance(matrix, Sparse) or matrix.tensor.layout not in _ADJACENCY_LAYOUTS:
        return False
    has_two_sparse_dims = matrix.ndim - matrix.tensor.dense_dim() == 2
    return has_two_sparse_dims and matrix.shape[:2] == (sizes[::-1] if sizes else (matrix.shape[0],) * 2)


def plain_on_host(tensor: Tensor) -> Tensor:
    """PyG's `EdgeIndex` and `Index` become the tensors that they wrap."""
    return (tensor.as_tensor() if hasattr(tensor, "as_tensor") else tensor).detach().cpu()


def _count_nodes(given: Mapping[str, Any], values: Mapping[str, object], edge_index: Tensor) -> int:
    def least() -> int:
        matrices = [value for name, value in given.items() if name in ("adj", "adj_t", "edge_index")]
        sizes = [matrix.size(0) for matrix in matrices if is_sparse(matrix)]
        ids = [ids for ids in (edge_index, values.get("face")) if isinstance(ids, Tensor) and is_ids(ids)]
        return max([*sizes, *(int(each.max()) + 1 for each in ids if each.numel())], default=0)

    count = count_nodes(values, edge_index.size(1), least)
    if count < 1:
        raise ValueError("The graph has no nodes. Give it features `x`, or set `num_nodes`.")
    return count
