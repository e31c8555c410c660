"""Refuses what follows the graph's numbering of the nodes, where a batch has numbered its rows anew.

That is an index that the module keeps, such as `split_idx["train"]`, or a tensor with a row for each node, such as a
table's weight. `provenance.py` marks those. Lists and arrays leave no trace, so they are also known by their values.
Nothing here communicates.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.batch.guards import GraphIdArray, GraphIdList, GraphIds, refusal
from lightning_scalegnn.batch.indexing import INDEXING, Lookup, lookups
from lightning_scalegnn.batch.marks import MARKS
from lightning_scalegnn.batch.nodes import NodeLayout
from lightning_scalegnn.graph import ids_of, slots_of
from lightning_scalegnn.sampling.links import SPLITS
from lightning_scalegnn.tensor import Layout, ShardedTensor, TorchFunction
from lightning_scalegnn.tensor.redistribute import ROW_WATCHERS
from lightning_scalegnn.tensor.sharded import FALLBACKS, RULES, Rule
from lightning_scalegnn.utils.callsite import callsite

ADVICE = (
    "A sample, or a batch with its seeds first, numbers its rows anew, so the graph's node ids name other nodes there. "
    "Pass the ids to ScaleGNNDataModule as `input_train_nodes` (or `input_val_nodes`, `input_test_nodes`), and select "
    "with `batch.train_mask` or `[: batch.batch_size]`. `batch.n_id` has each row's id, as for "
    "`torch.isin(batch.n_id, ids)`."
)
_ADVICE_ON_ROWS = (
    "A sample, or a batch with its seeds first, numbers its rows anew, so these would be other nodes' rows. Take the "
    "batch's own rows first, as in `tensor[batch.n_id]` or `embedding(batch.n_id)`."
)
_ADVICE_ON_EDGES = "Each sample has other edges. Make it a boolean attribute of the graph's edges, which follows them."
_WATCHED_BATCHES = 4
_KEPT_INDICES = 8  # of one line
_FEW = 2  # So few rows may be the same by chance.
_CHANCE = 1e-6


class FixedIndexError(ValueError):
    """Its message starts with `At <file>:<line>, `."""

    @classmethod
    def here(cls, finding: str, advice: str) -> "FixedIndexError":
        return cls(f"At {callsite()}, {finding}. {advice}")


class _Sighting(NamedTuple):
    given: object  # Holding it keeps its memory from being reused.
    positions: Tensor
    batch: int


@dataclass
class _Line:
    batches: list[object] = field(default_factory=list)
    sightings: list[_Sighting] = field(default_factory=list)


def is_renumbered(rows: Layout) -> bool:
    return isinstance(rows, NodeLayout) and not rows.partition.is_in_id_order


def is_identity(index: Tensor) -> bool:
    is_flat = index.ndim == 1 and index.dtype in (torch.long, torch.int)
    return is_flat and bool((index == torch.arange(len(index), device=index.device)).all())


# Tensors with a row for each node


def watch_rows(rows: Layout, tensor: Tensor) -> None:
    """Note that `tensor` is taken to have a row for each of `rows`, which are not its own layout."""
    if isinstance(tensor, ShardedTensor) and rows.is_of_table:
        rows, name = tensor.rows, "a table"
    elif is_renumbered(rows) and (mark := MARKS.of(tensor)) is not None and mark.has_rows:
        name = mark.name
    else:
        return
    if not isinstance(rows, NodeLayout) or rows.length != rows.graph.num_nodes or _is_unmoved(rows, None):
        return
    if not _is_constant(tensor):
        raise _out_of_order(name, "meets the rows of the batch")


def watch_lookup(rows: NodeLayout, lookup: Lookup) -> None:
    """Note a lookup in a step on a batch with these `rows`."""
    target, dim, index = lookup
    if MARKS.are_positions(index) and (name := _in_graph_order(rows, target, dim)):
        raise _out_of_order(name, "is indexed by the batch's edges or pairs")


def watch_slice(rows: NodeLayout, target: Tensor, key: object) -> None:
    first = key[0] if isinstance(key, tuple) and key else key
    if not isinstance(first, slice) or first.start or type(first.stop) is not int or target.ndim == 0:
        return
    if not _has_seeds(rows) or not first.stop == rows.num_seeds < len(target):
        return
    name = _in_graph_order(rows, target, 0)
    if name and not _is_unmoved(rows, torch.arange(rows.num_seeds, device="cpu")):
        raise _out_of_order(name, "is cut to `batch.batch_size`")


def watch_features(x: Tensor, dim: int, edge_index: Tensor) -> None:
    """Note that a layer passes `x` along these edges."""
    if MARKS.of(x) is None or not isinstance(edge_index, ShardedTensor):
        return
    for rows in edge_index.rows.nodes.siblings:
        if isinstance(rows, NodeLayout) and is_renumbered(rows):
            watch_lookup(rows, Lookup(x, dim % x.ndim, edge_index))


def _in_graph_order(rows: NodeLayout, tensor: Tensor, dim: int) -> str | None:
    """The name of a tensor whose `dim` runs over the graph's nodes, and not in the batch's order."""
    mark = MARKS.of(tensor)
    if mark is None or not mark.has_rows or tensor.size(dim) != rows.graph.num_nodes:
        return None
    return None if _is_unmoved(rows, None) or _is_constant(tensor) else mark.name


def _is_constant(tensor: Tensor) -> bool:
    """Then its order does not matter."""
    if isinstance(tensor, ShardedTensor) or tensor.requires_grad or tensor.layout != torch.strided:
        return False
    return bool((tensor == tensor.flatten()[:1]).all())


def _out_of_order(name: str, finding: str) -> FixedIndexError:
    shown = name if name == "a table" else f"`{name}`"
    return FixedIndexError.here(f"a tensor in the graph's order, from {shown}, {finding}", _ADVICE_ON_ROWS)


# Indices and masks


def watch_index(rows: Layout, index: Any) -> None:
    """Note that `index` names some of `rows`."""
    if isinstance(index, ShardedTensor) or not (is_renumbered(rows) or rows.is_of_sampled_edges):
        return
    mark = MARKS.of(index)
    is_kept = mark is not None and (mark.selects or getattr(index, "dtype", None) == torch.bool)
    subject = f"an index or mask from `{mark.name}`" if mark and is_kept else "a fixed index or mask"
    if not isinstance(rows, NodeLayout):
        if is_kept and getattr(index, "ndim", 1) > 0:
            raise FixedIndexError.here(f"{subject} selects edges of the batch", _ADVICE_ON_EDGES)
        return
    if isinstance(index, GraphIds | GraphIdList | GraphIdArray) and hasattr(index, "attribute"):
        raise refusal(index.attribute)
    if _names_other_nodes(rows, index) if is_kept else _seems_fixed(rows, index):
        raise FixedIndexError.here(f"{subject} selects rows of the batch", ADVICE)


def _names_other_nodes(rows: NodeLayout, index: Any) -> bool:
    """For an index that was there before the batch."""
    if (positions := _positions(index, rows.length)) is None:
        return False
    distinct = positions.unique()
    if _is_unmoved(rows, distinct) or (len(positions) == rows.length and is_identity(positions)):
        return False
    return not _are_first_seeds(rows, distinct) or any(_is_all_of(split, rows, distinct) for split in _splits(rows))


def _seems_fixed(rows: NodeLayout, index: Any) -> bool:
    """For an index of unknown origin. Each line is watched for its first few batches."""
    key = callsite(), rows.graph, rows.seeds, torch.is_grad_enabled()
    line = rows.grid.run.watched_lines.setdefault(key, _Line())
    if len(line.batches) > _WATCHED_BATCHES:
        line.sightings.clear()
        return False
    batch = (id(rows), rows.steps) if rows.partition.is_whole else rows.checksum()
    if batch not in line.batches:
        line.batches.append(batch)
    if (positions := _positions(index, rows.length)) is None:
        return False
    distinct, number = positions.unique(), line.batches.index(batch)
    if len(distinct) == rows.length or _are_first_seeds(rows, distinct) or _is_unmoved(rows, distinct):
        return False
    if len(distinct) > _FEW and _has_known_ids(rows, distinct):
        return True
    for earlier in line.sightings:
        if (
            earlier.batch != number
            and _is_same_memory(earlier.given, index)
            and torch.equal(earlier.positions, distinct)
        ):
            return True
    if sum(earlier.batch == number for earlier in line.sightings) < _KEPT_INDICES:
        line.sightings.append(_Sighting(index, distinct, number))
    return False


def _positions(index: Any, length: int) -> Tensor | None:
    """A copy on the host. `None` for an index that selects nothing, or that torch is about to refuse."""
    try:
        values = index.detach().cpu() if isinstance(index, Tensor) else torch.from_numpy(np.array(index))
    except (TypeError, ValueError, RuntimeError):
        return None
    if values.ndim == 0 or values.is_floating_point() or values.layout != torch.strided:
        return None
    if values.dtype == torch.bool:
        if len(values) != length:
            return None
        values = values.nonzero()[:, 0]
    if values.numel() == 0 or not -length <= values.min() <= values.max() < length:
        return None
    return values.long() % length


def _has_seeds(rows: NodeLayout) -> bool:
    return rows.seeds is not None or rows.partition.num_seeds is not None


def _are_first_seeds(rows: NodeLayout, distinct: Tensor) -> bool:
    return _has_seeds(rows) and len(distinct) == int(distinct[-1]) + 1 <= rows.num_seeds


def _ids_at(rows: NodeLayout, positions: Tensor) -> Tensor:
    partition = rows.partition.on_host
    return ids_of(partition.all_slots[partition.places(positions)], rows.graph.num_nodes)


def _is_unmoved(rows: NodeLayout, positions: Tensor | None) -> bool:
    """Whether a batch of the whole graph has left these rows, or all, in their places."""
    if rows.partition.is_in_id_order or not rows.partition.is_whole:
        return rows.partition.is_in_id_order
    positions = torch.arange(rows.length, device="cpu") if positions is None else positions
    return torch.equal(_ids_at(rows, positions), positions)


def _splits(rows: NodeLayout) -> Iterator[Tensor]:
    masks = (rows.graph.node_mask(f"{split}_mask") for split in SPLITS)
    return (mask for mask in masks if mask is not None)


def _are_in(split: Tensor, rows: NodeLayout, ids: Tensor) -> Tensor:
    return split[rows.graph.node_rows(slots_of(ids, rows.graph.num_nodes))]


def _is_all_of(split: Tensor, rows: NodeLayout, ids: Tensor) -> bool:
    return bool(_are_in(split, rows, ids).all()) and int(split.count_nonzero()) == len(ids)


def _has_known_ids(rows: NodeLayout, ids: Tensor) -> bool:
    """Whether these are the ids of a split or of a kept list, or so many of them as chance would not give."""
    if rows.partition.is_whole and any(_is_all_of(split, rows, _ids_at(rows, ids)) for split in _splits(rows)):
        return False  # They are where the batch has put a split.
    if any(_is_all_of(split, rows, ids) for split in _splits(rows)):
        return True
    if len(ids.diff().unique()) == 1:
        return False  # A step may build such a pattern from the number of rows alone.
    # A set may be the graph's first ids, so its share is taken among those up to the highest.
    below = torch.arange(int(ids[-1]) + 1, device="cpu")
    sets = [_are_in(split, rows, below) for split in _splits(rows)]
    kept = (_positions(sequence, rows.graph.num_nodes) for sequence, _ in MARKS.sequences.values())
    lists = [listed.unique() for listed in kept if listed is not None]
    if any(torch.equal(listed, ids) for listed in lists):
        return True
    sets += [torch.isin(below, listed) for listed in lists]
    runs = int((ids.diff() > 1).sum()) + 1  # Neighbouring ids are often in one set, so they count once.
    return any(known[ids].all() and runs * math.log(known.float().mean()) < math.log(_CHANCE) for known in sets)


def _is_same_memory(earlier: object, index: object) -> bool:
    if isinstance(earlier, Tensor) and isinstance(index, Tensor):
        return earlier.data_ptr() == index.data_ptr()
    if isinstance(earlier, np.ndarray) and isinstance(index, np.ndarray):
        return np.may_share_memory(earlier, index)
    return earlier is index and not isinstance(index, tuple)  # Python keeps a literal tuple for the next call.


def _watching(rule: Rule | None) -> Rule:
    def watched(func: TorchFunction, *args: Any, **kwargs: Any) -> Any:
        is_watched, is_own = False, len(args) == 2 and isinstance(args[1], ShardedTensor)
        for target, dim, index in () if is_own else lookups(func, args, kwargs):
            if isinstance(target, ShardedTensor) and dim == target.row_dim and not isinstance(index, ShardedTensor):
                is_watched |= is_renumbered(target.rows)
                watch_index(target.rows, index)
        try:
            return (rule or FALLBACKS["gather"])(func, *args, **kwargs)
        except IndexError as error:
            if is_watched and ADVICE not in str(error):
                error.args = (f"{error} {ADVICE}",)
            raise

    return watched


ROW_WATCHERS.append(watch_rows)
RULES.update({function: _watching(RULES.get(function)) for function in INDEXING})
