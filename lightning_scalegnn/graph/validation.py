"""Checks on a user's graph. Each error names the value, what was expected and the fix."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.graph.attributes import offsets_name

_CHUNK = 1 << 22


def check_edge_index(edge_index: object, name: str = "edge_index") -> None:
    if not isinstance(edge_index, Tensor):
        raise TypeError(
            f"`{name}` is a {type(edge_index).__name__}, but must be a tensor of shape [2, num_edges]. "
            f"Convert it with `torch.as_tensor({name})`."
        )
    if edge_index.is_floating_point() or edge_index.is_complex() or edge_index.dtype == torch.bool:
        raise TypeError(f"`{name}` has dtype {edge_index.dtype}, but node ids must be integers. Use `{name}.long()`.")
    if edge_index.dim() != 2 or edge_index.size(0) != 2:
        by_rows = edge_index.dim() == 2 and edge_index.size(1) == 2
        fix = f"Use `{name}.t().contiguous()`." if by_rows else "Stack the sources on the targets."
        raise ValueError(f"`{name}` has shape {list(edge_index.shape)}, but must be [2, num_edges]. {fix}")


def check_ends(name: str, edge_index: Tensor, sizes: tuple[int, int]) -> None:
    if sizes[0] == sizes[1]:
        return check_node_ids(name, edge_index, sizes[0])
    for end, count in enumerate(sizes):
        check_node_ids(f"{name}[{end}]", edge_index[end], count)


def check_list_bounds(name: str, bounds: Tensor, total: int, is_first: bool = True) -> None:
    """`bounds` are those of consecutive nodes' lists, which are among `total` ids."""
    if (is_first and bounds[0] != 0) or bounds[-1] > total or (bounds.diff() < 0).any():
        raise ValueError(
            f"`{offsets_name(name)}` must say where each node's list starts in `{name}`, as for `EmbeddingBag`: "
            f"from 0, never falling, and at most {total}. From lengths, that is `lengths.cumsum(0) - lengths`."
        )


def check_node_ids(name: str, ids: Tensor, num_nodes: int) -> None:
    if ids.numel() == 0:
        return
    lowest, highest = (int(value) for value in ids.aminmax())
    if lowest < 0 or highest >= num_nodes:
        raise ValueError(
            f"`{name}` holds the node id {lowest if lowest < 0 else highest}, but the graph has {num_nodes} nodes, "
            f"so ids must be in the range 0 to {num_nodes - 1}. Number the nodes from 0, and give each a row of "
            "features."
        )


def check_length(name: str, length: int | None, expected: int, unit: str) -> None:
    if length != expected:
        raise ValueError(length_message(name, length, expected, unit))


def length_message(name: str, length: int | None, expected: int, unit: str) -> str:
    found = "is a single value" if length is None else f"has length {length}"
    return f"`{name}` {found}, but the graph has {expected} {unit}s. Give it one row for each {unit}, or remove it."


def not_finite(name: str, values: Tensor, unit: str, first_row: int = 0) -> str | None:
    """A warning's text, if some feature is NaN or infinite."""
    if values.ndim == 0 or not (at := first_not_finite(values)):
        return None
    return (
        f"`{name}` holds {float(values[at])} at {unit} {first_row + at[0]}. Unless the module replaces such values, "
        f"for instance with `{name}.nan_to_num(0, 0, 0)`, they make its loss NaN."
    )


def first_not_finite(values: Tensor) -> tuple[int, ...] | None:
    if not values.is_floating_point() or values.numel() == 0:
        return None
    rows = max(1, _CHUNK // values[0].numel())
    for index, chunk in enumerate(values.split(rows)):
        if not all(bound.isfinite() for bound in chunk.aminmax()):
            row, *others = (~chunk.isfinite()).nonzero()[0].tolist()
            return index * rows + row, *others
    return None


def split_masks(splits: Mapping[str, object] | None, num_nodes: int) -> dict[str, Tensor]:
    """`train_mask` and its kin, for those splits whose nodes the user gave."""
    given = {split: nodes for split, nodes in (splits or {}).items() if nodes is not None}
    return {f"{split}_mask": as_mask(f"input_{split}_nodes", nodes, num_nodes) for split, nodes in given.items()}


def host_tensor(values: object) -> Tensor:
    """torch alone would read a pandas column by its labels, and refuse a reversed array."""
    if not isinstance(values, Tensor) and hasattr(values, "__array__"):
        values = np.array(values, order="C")
    return torch.as_tensor(values).cpu()


def as_mask(name: str, nodes: object, num_nodes: int) -> Tensor:
    """A boolean mask from a mask or an index list."""
    try:
        values = host_tensor(nodes)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"`{name}` is {nodes!r:.60}, but must be a boolean mask or a list of node ids.") from error
    if values.dtype == torch.bool:
        check_length(name, len(values) if values.dim() else None, num_nodes, "node")
        return values
    if values.numel() and (values.is_floating_point() or values.squeeze().dim() > 1):
        raise TypeError(
            f"`{name}` has dtype {values.dtype} and shape {list(values.shape)}, but must be a boolean mask or a "
            "flat list of integer node ids. Convert it with `.bool()` or `.long()`."
        )
    ids = values.long().reshape(-1)
    check_node_ids(name, ids, num_nodes)
    if len(ids) == num_nodes > 2 and int(ids.max()) <= 1:
        raise ValueError(
            f"`{name}` holds a 0 or 1 for every node, but has dtype {values.dtype}, so it would be read as a list of "
            "node ids. If it is a mask, convert it with `.bool()`."
        )
    return torch.zeros(num_nodes, dtype=torch.bool).index_fill_(0, ids, True)
