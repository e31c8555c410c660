"""Gives a set of pairs to predict its own attributes, such as `edge_label_time`."""

import torch
from torch import Tensor

from lightning_scalegnn.graph.attributes import Attribute, Kind, labels_name, pair_suffix
from lightning_scalegnn.graph.graph import Graph
from lightning_scalegnn.graph.ownership import slots_of
from lightning_scalegnn.graph.values import length_of


def nest_pair_attributes(graph: Graph, is_as_given: bool) -> None:
    """Move each attribute that is named after some pairs, and has a row for each, into the graph of those pairs.

    Args:
        is_as_given: Whether attributes hold their rows in the user's order, which those of a store do not.
    """
    sets = {labels_name(name): value for name, (kind, value, _) in graph.attributes.items() if kind is Kind.PAIRS}
    for labels, pairs in sets.items():
        for name, (kind, value, dim) in list(graph.attributes.items()):
            is_named_so = name == f"{labels}_{pair_suffix(name)}" and kind is not Kind.LISTS
            if not is_named_so or length_of(value, dim) != pairs.num_edges:
                continue
            if not is_as_given:
                if not isinstance(value, Tensor):
                    continue
                value = value.index_select(dim, _rows_in_given_order(graph, kind, pairs.num_edges)[pairs.edge_ids])
            pairs.attributes[name] = Attribute(Kind.EDGE, value, dim)
            del graph.attributes[name]


def _rows_in_given_order(graph: Graph, kind: Kind, count: int) -> Tensor:
    """There may be as many pairs as nodes or edges, and the store has then sorted the attribute with those."""
    if kind is Kind.EDGE:
        return graph.edge_ids.argsort()
    return slots_of(torch.arange(count), count) if kind is Kind.NODE else torch.arange(count)
