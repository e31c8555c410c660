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
from torch.nn.parameter import is_lazy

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
    is_followed: bool = False  # Then a copy of a kept tensor has been known by its mark.


def is_renumbered(rows: Layout) -> bool:
    return isinstance(rows, NodeLayout) and not rows.partition.is_in_id_order


def has_values(tensor: Tensor) -> bool:
    """Others may raise an error when they are asked for their shape, or compared."""
    with torch._C.DisableTorchFunction():
        return not (is_lazy(tensor) or tensor.is_nested or tensor.is_meta)


def is_identity(index: Tensor) -> bool:
    if not has_values(index) or torch._C._functorch.is_functorch_wrapped_tensor(index):
        return False
    is_flat = index.ndim == 1 and index.dtype in (torch.long, torch.int)
    return is_flat and bool((index == torch.arange(len(index), device=index.device)).all())


# Tensors with a row for each node


def watch_rows(rows: Layout, tensor: Tensor | np.ndarray) -> None:
    """Note that `tensor` is taken to have a row for each of `rows`, which are not its own layout."""
    if isinstance(tensor, ShardedTensor) and rows.is_of_table:
        rows, name = tensor.rows, "a table"
    elif is_renumbered(rows) and (mark := MARKS.of(tensor)) is not None and mark.has_rows:
        name = mark.name
    else:
        return
    if not isinstance(rows, NodeLayout) or rows.length != rows.graph.num_nodes or _is_unmoved(rows, None):
        return
    if not _is_constant(tensor) and not MARKS.is_restoring():
        raise _out_of_order(name, "meets the rows of the batch")


def watch_lookup(rows: NodeLayout, lookup: Lookup) -> None:
    """Note a lookup in a step on a batch with these `rows`."""
    target, dim, index = lookup
    is_mask = MARKS.order_of(index) is rows and index.dtype == torch.bool
    if is_mask or MARKS.names_rows(index, rows):
        watch_selection(rows, target, dim)
    is_counting = type(index) is Tensor and index.shape == (rows.length,) and rows.length < rows.graph.num_nodes
    if is_counting and _is_trained(target) and is_identity(index) and (name := _in_graph_order(rows, target, dim)):
        raise _out_of_order(name, "is indexed by the numbers of the batch's rows")
    if isinstance(target, ShardedTensor):
        return  # Its rule watches the index, in every step.
    if dim == 0 and MARKS.order_of(target) is rows:
        watch = watch_kept_index if isinstance(index, Tensor) else watch_index
        watch(rows, index)
    elif target in MARKS.sampled_edges and MARKS.sampled_edges[target] == dim:
        _watch_edges(index)


def watch_selection(rows: NodeLayout, target: Tensor | np.ndarray, dim: int) -> None:
    """Note that `target` is indexed by a mask or by positions of `rows`."""
    if name := _in_graph_order(rows, target, dim):
        raise _out_of_order(name, "is indexed by the batch's edges, pairs, masks or rows")


def watch_slice(rows: NodeLayout, target: Tensor | np.ndarray, key: object) -> None:
    first = key[0] if isinstance(key, tuple) and key else key
    if not isinstance(first, slice) or first.start or type(first.stop) is not int or target.ndim == 0:
        return
    is_all_rows = first.stop == rows.length < len(target)
    if is_all_rows and _is_trained(target) and (name := _in_graph_order(rows, target, 0)):
        raise _out_of_order(name, "is cut to `batch.num_nodes`")
    if not _has_seeds(rows) or not first.stop == rows.num_seeds < len(target):
        return
    name = _in_graph_order(rows, target, 0)
    if name and not _is_unmoved(rows, torch.arange(rows.num_seeds, device="cpu")):
        raise _out_of_order(name, "is cut to `batch.batch_size`")


def watch_features(x: Tensor, dim: int, edge_index: Tensor, end: int = 0) -> None:
    """Note that a layer indexes `x` by the row `end` of these edges."""
    if MARKS.of(x) is None or not isinstance(edge_index, ShardedTensor) or not MARKS.are_positions(edge_index):
        return
    for rows in MARKS.ends_of(edge_index)[end : end + 1] or edge_index.rows.nodes.siblings:
        if isinstance(rows, NodeLayout) and is_renumbered(rows):
            watch_selection(rows, x, dim % x.ndim)


def _in_graph_order(rows: NodeLayout, tensor: Tensor | np.ndarray, dim: int) -> str | None:
    """The name of a tensor whose `dim` runs over the graph's nodes, and not in the batch's order."""
    mark = MARKS.of(tensor)
    if mark is None or not mark.has_rows or tensor.shape[dim] != rows.graph.num_nodes:
        return None
    return None if _is_unmoved(rows, None) or _is_constant(tensor) else mark.name


def _is_trained(tensor: object) -> bool:
    return isinstance(tensor, torch.nn.Parameter | ShardedTensor)


def _is_constant(tensor: Tensor | np.ndarray) -> bool:
    """Then its order does not matter."""
    if isinstance(tensor, np.ndarray):
        return bool((tensor == tensor.flat[:1]).all())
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
    if not isinstance(rows, NodeLayout):
        return _watch_edges(index)
    name = _kept_as(index)
    is_kept = name is not None
    subject = f"an index or mask from `{name}`" if is_kept else "a fixed index or mask"
    if isinstance(index, GraphIds | GraphIdList | GraphIdArray) and hasattr(index, "attribute"):
        raise refusal(index.attribute)
    is_wrong = _names_other_nodes(rows, index) if is_kept else _seems_fixed(rows, index)
    if is_wrong and not MARKS.is_restoring():
        raise FixedIndexError.here(f"{subject} selects rows of the batch", ADVICE)


def watch_kept_index(rows: Layout, index: Any) -> None:
    """As `watch_index`, but it never goes by an index's values alone."""
    if _kept_as(index) is not None:
        watch_index(rows, index)


def _watch_edges(index: Any) -> None:
    """Note that `index` names some of a sample's edges."""
    if (name := _kept_as(index)) is not None and getattr(index, "ndim", 1) > 0:
        raise FixedIndexError.here(f"an index or mask from `{name}` selects edges of the batch", _ADVICE_ON_EDGES)


def _kept_as(index: object) -> str | None:
    mark = MARKS.of(index)
    is_kept = mark is not None and (mark.selects or getattr(index, "dtype", None) == torch.bool)
    return mark.name if mark and is_kept else None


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
    line.is_followed |= bool(MARKS.followed_rows)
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
    if rows.partition.is_whole and any(_is_all_of(split, rows, _ids_at(rows, distinct)) for split in _splits(rows)):
        return False  # They are where the batch has put a split.
    if len(distinct) > _FEW and _has_known_ids(rows, distinct):
        return True
    if len(distinct) > _FEW and not line.is_followed and _is_copy_of_kept(distinct):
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
    values = values.long()
    if values.numel() == 0 or not -length <= values.min() <= values.max() < length:
        return None
    return values % length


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
    if any(_is_all_of(split, rows, ids) for split in _splits(rows)):
        return True
    if len(ids.diff().unique()) == 1:
        return False  # A step may build such a pattern from the number of rows alone.
    # A set may be the graph's first ids, so its share is taken among those up to the highest.
    below = torch.arange(int(ids[-1]) + 1, device="cpu")
    sets = [_are_in(split, rows, below) for split in _splits(rows)]
    lists = list(_kept_lists(rows.graph.num_nodes))
    if any(torch.equal(listed, ids) for listed in lists):
        return True
    sets += [torch.isin(below, listed) for listed in lists]
    runs = int((ids.diff() > 1).sum()) + 1  # Neighbouring ids are often in one set, so they count once.
    return any(known[ids].all() and runs * math.log(known.float().mean()) < math.log(_CHANCE) for known in sets)


def _kept_lists(num_nodes: int) -> Iterator[Tensor]:
    sequence: Any
    for sequence, mark in MARKS.sequences.values():
        size = sequence.size if isinstance(sequence, np.ndarray) else len(sequence)
        if mark.selects and size <= num_nodes and (listed := _positions(sequence, num_nodes)) is not None:
            yield listed.unique()


def _is_copy_of_kept(ids: Tensor) -> bool:
    """As `module.test_idx.to(device)` is in a callback."""
    kept = [tensor for tensor, mark in MARKS.tensors.items() if mark.selects and _is_vector(tensor, len(ids))]
    return any(torch.equal(tensor.cpu().long().unique(), ids) for tensor in kept)


def _is_vector(tensor: Tensor, length: int) -> bool:
    return has_values(tensor) and tensor.layout == torch.strided and tensor.shape == (length,)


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
