"""The pairs of nodes that a batch is to score, and their negatives. Every rank derives them alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

import scalegnn_kernels as kernels
from lightning_scalegnn.graph import AnyGraph, EdgeKey, Graph, Kind, edge_sets, labels_name
from lightning_scalegnn.graph.attributes import pair_suffix
from lightning_scalegnn.graph.splits import SPLITS
from lightning_scalegnn.graph.values import length_of, rows_of
from lightning_scalegnn.sampling.subset import Subset

PAIRS = "edge_label_index"

PairsKey = tuple[EdgeKey, str]  # the edge type and the attribute under which a batch has a set of pairs


@dataclass(frozen=True, eq=False)
class Pairs:
    """Those edges of `graph` whose two ends are in the batch.

    Attributes:
        drawn: Or just these entries of its adjacency. Their ends are in the batch.
        mode: `"binary"` or `"triplet"`, if each pair gets `amount` negatives, which `key` fixes.
    """

    graph: Graph
    drawn: Subset | None = None
    mode: str | None = None
    amount: int = 1
    key: int = 0

    @property
    def has_labels(self) -> bool:
        return "edge_label" in self.graph.attributes and self.graph.attributes["edge_label"].kind is Kind.EDGE

    def negatives(self, ids: Tensor, num_targets: int) -> Tensor | None:
        """For the pairs with these ids, `[pairs, amount]` uniform rows among the batch's targets."""
        if self.mode is None:
            return None
        high, low = kernels.uniform(self.key, ids, 2 * self.amount).double().split(self.amount, 1)
        return ((high + low * 2.0**-24) * num_targets).long()

    def as_attributes(
        self, name: str, index: Tensor, read: Callable[[str], Any], negatives: Tensor | None
    ) -> dict[str, object]:
        """Named and ordered as by PyG's `LinkNeighborLoader`. The tensors may be sharded.

        Args:
            read: Returns the batch's rows of one of `graph`'s attributes.
        """
        values = self._with_negatives(name, index, read("edge_label") if self.has_labels else None, negatives)
        for own, (kind, _, dim) in self.graph.attributes.items():
            if kind is Kind.EDGE and (suffix := pair_suffix(own)):
                value = read(own)
                if negatives is not None and self.mode == "binary":  # A negative has the values of its pair.
                    value = repeated(value, 1 + self.amount, dim)
                values[own] = values[f"{labels_name(name)}_{suffix}"] = value
        return values

    def _with_negatives(self, name: str, index: Tensor, labels: Any, negatives: Tensor | None) -> dict[str, object]:
        values: dict[str, object] = {name: index} | ({} if labels is None else {labels_name(name): labels})
        if negatives is None:
            return values
        if self.mode == "triplet":
            targets = negatives if self.amount > 1 else negatives[:, 0]
            return values | {"src_index": index[0], "dst_pos_index": index[1], "dst_neg_index": targets}
        labels = torch.ones_like(index[0], dtype=torch.get_default_dtype()) if labels is None else labels
        wrong = [torch.stack([index[0], negatives[:, column]]) for column in range(self.amount)]
        zeros = [torch.zeros_like(labels)] * self.amount
        return {name: torch.cat([index, *wrong], 1), labels_name(name): torch.cat([labels, *zeros])}

    def end_slots(self) -> tuple[np.ndarray, np.ndarray]:
        """The sources and the targets of the drawn pairs."""
        assert self.drawn is not None
        adjacency, (entries,) = self.graph.adjacency, self.drawn.within([(0, self.graph.num_edges)])
        return adjacency.indices.numpy()[entries], adjacency.indptr.numpy().searchsorted(entries, "right") - 1


def repeated(value: Any, times: int, dim: int) -> object:
    if isinstance(value, Tensor):
        return torch.cat([value] * times, dim)
    return rows_of(value, torch.arange(length_of(value, dim) or 0).repeat(times), dim)


def stage_pairs(graph: AnyGraph, split: str | None) -> dict[PairsKey, Pairs]:
    """For a split, `<split>_edge_label_index` becomes `edge_label_index`, and those of other splits are left out."""
    found: dict[PairsKey, Pairs] = {}
    for edge_type, edges in edge_sets(graph).items():
        named = {name: value for name, (kind, value, _) in edges.attributes.items() if kind is Kind.PAIRS}
        if split is not None:
            own = {PAIRS: named[f"{split}_{PAIRS}"]} if f"{split}_{PAIRS}" in named else {}
            named = {name: value for name, value in named.items() if name.removesuffix(f"_{PAIRS}") not in SPLITS} | own
        found |= {(edge_type, name): Pairs(value) for name, value in named.items()}
    return found
