"""Which nodes are for training, validation and test. A graph may say so by masks or by lists of ids."""

from collections.abc import Container
from itertools import product

import torch
from torch import Tensor

from lightning_scalegnn.graph.attributes import Attribute, Kind
from lightning_scalegnn.graph.graph import Graph
from lightning_scalegnn.graph.ownership import ids_of, slots_of
from lightning_scalegnn.graph.typed import AnyGraph, node_sets
from lightning_scalegnn.graph.validation import as_mask

SPLITS = ("train", "val", "test")
_SPELLINGS = {"val": ("val", "valid")}


def split_name(names: Container[str], split: str) -> str | None:
    """The attribute that holds a split, under one of the names that PyG's DataModules look for."""
    spellings = _SPELLINGS.get(split, (split,))
    candidates = (f"{spelling}_{suffix}" for spelling in spellings for suffix in ("mask", "idx", "index"))
    return next((name for name in candidates if name in names), None)


def given_name(nodes: Graph, split: str) -> str | None:
    """The attribute in which the user gave a split. A list has an order, which its mask lacks."""
    return split_name(nodes.attributes.keys() - nodes.added_masks, split)


def as_given(nodes: Graph, name: str) -> object:
    """A split's attribute in the user's order. A store sorts whatever has a row for each node."""
    kind, value, _ = nodes.attributes[name]
    if kind is Kind.NODE and not nodes.has_rows_by_id:
        return value[slots_of(torch.arange(nodes.num_nodes, device="cpu"), nodes.num_nodes)]
    return value


def mask_of(nodes: Graph, split: str) -> Tensor | None:
    """A split as a mask, in the order of the node attributes' rows. It has a column for each of several splits."""
    name = split_name(nodes.attributes, split)
    if name is None or nodes.attributes[name].kind is Kind.EDGE:  # That splits the edges.
        return None
    kind, value, _ = nodes.attributes[name]
    if kind is Kind.NODE and name.endswith("_mask") and isinstance(value, Tensor):
        return value if value.dtype == torch.bool else value.bool()
    by_id = as_mask(name, as_given(nodes, name), nodes.num_nodes)
    return by_id if nodes.has_rows_by_id else by_id[ids_of(torch.arange(len(by_id), device="cpu"), len(by_id))]


def not_held_out(nodes: Graph) -> Tensor | None:
    """A flat mask of the nodes that are neither for validation nor for test. `None` without such splits."""
    masks = [mask for split in SPLITS[1:] if (mask := mask_of(nodes, split)) is not None]
    if not masks:
        return None
    return ~torch.cat([mask if mask.ndim == 2 else mask[:, None] for mask in masks], 1).any(1)


def training_mask(nodes: Graph) -> Tensor | None:
    """The nodes that a statistic may be taken from. `None` stands for all."""
    mask = mask_of(nodes, "train")
    return mask if mask is not None and mask.ndim == 1 else not_held_out(nodes)


def add_masks(graph: AnyGraph) -> None:
    """Give each split that is a list a mask too, which follows a sample. The user's own graph stays as it is."""
    for nodes, split in product(node_sets(graph).values(), SPLITS):
        if f"{split}_mask" not in nodes.attributes and (mask := mask_of(nodes, split)) is not None:
            nodes.attributes[f"{split}_mask"] = Attribute(Kind.NODE, mask)
            nodes.added_masks |= {f"{split}_mask"}
