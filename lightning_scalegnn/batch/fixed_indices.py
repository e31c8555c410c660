"""Notices an index that the module keeps, such as `split_idx["train"]`, on rows that each batch numbers anew.

Each line is watched for its first few batches. Nothing here communicates, or changes what a call does.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.batch.guards import GraphIdArray, GraphIdList, GraphIds, refusal
from lightning_scalegnn.batch.indexing import INDEXING, lookups
from lightning_scalegnn.batch.nodes import NodeLayout
from lightning_scalegnn.graph import ids_of, slots_of
from lightning_scalegnn.sampling.links import SPLITS
from lightning_scalegnn.tensor import Layout, ShardedTensor, TorchFunction
from lightning_scalegnn.tensor.redistribute import ROW_WATCHERS
from lightning_scalegnn.tensor.sharded import FALLBACKS, RULES, Rule
from lightning_scalegnn.utils.callsite import callsite

ADVICE = (
    "A sample, or a batch with `seeds_first`, numbers its rows anew, so the graph's node ids name other nodes there. "
    "Pass the ids to ScaleGNNDataModule as `input_train_nodes` (or `input_val_nodes`, `input_test_nodes`), and select "
    "with `batch.train_mask`. `batch.n_id` has each row's id."
)
_WATCHED_BATCHES = 4
_KEPT_INDICES = 8  # of one line
_FEW = 2  # So few rows may be the same twice by chance.
_CHANCE = 1e-6


class FixedIndexWarning(UserWarning):
    """The same index selected rows of batches whose nodes differ."""


class _Sighting(NamedTuple):
    given: object  # Holding it keeps its memory from being reused.
    positions: Tensor
    batch: int


@dataclass
class _Line:
    batches: list[object] = field(default_factory=list)
    sightings: list[_Sighting] = field(default_factory=list)
    is_settled: bool = False


def watch_index(rows: Layout, index: Any) -> None:
    """Note that `index` names some of `rows`, and warn once in a run if it is fixed."""
    if not _is_watched(rows, index):
        return
    assert isinstance(rows, NodeLayout)
    if isinstance(index, GraphIds | GraphIdList | GraphIdArray) and hasattr(index, "attribute"):
        raise refusal(index.attribute)
    _watch(rows, index, _is_fixed, "a fixed index or mask selects rows of the batch")


def _watch_rows(rows: Layout, tensor: Tensor) -> None:
    """Note that an ordinary tensor is taken to have a row for each of `rows`. Only the whole graph's could fit."""
    if isinstance(rows, NodeLayout) and rows.partition.is_whole and not rows.partition.is_in_id_order:
        _watch(rows, tensor, _is_kept, "a kept tensor, in the graph's order, meets the rows of the batch")


def _watch(rows: NodeLayout, index: Any, is_fixed: Callable[[_Line, NodeLayout, Any], bool], finding: str) -> None:
    run, site = rows.grid.run, callsite()
    line = run.watched_lines.setdefault((site, finding, rows.graph, rows.seeds, torch.is_grad_enabled()), _Line())
    if line.is_settled or site in run.fixed_indices:
        return
    if is_fixed(line, rows, index):
        run.fixed_indices.append(site)
        if len(run.fixed_indices) == 1 and rows.grid.world.rank == 0:
            message = f"At {site}, {finding}. {ADVICE}"
            warnings.warn_explicit(message, FixedIndexWarning, site.filename, site.lineno)
    if len(line.batches) > _WATCHED_BATCHES:
        line.is_settled, line.sightings = True, []


def _is_watched(rows: Layout, index: object) -> bool:
    return isinstance(rows, NodeLayout) and not rows.partition.is_in_id_order and not isinstance(index, ShardedTensor)


def _number_of_batch(line: _Line, rows: NodeLayout) -> int:
    batch = (id(rows), rows.steps) if rows.partition.is_whole else rows.checksum()
    if batch not in line.batches:
        line.batches.append(batch)
    return line.batches.index(batch)


def _is_kept(line: _Line, rows: NodeLayout, tensor: Tensor) -> bool:
    number = _number_of_batch(line, rows)
    if any(earlier.batch != number and _is_same_memory(earlier.given, tensor) for earlier in line.sightings):
        are_moved = not _is_right_for_any_nodes(rows, torch.arange(rows.length - 1, device="cpu"))
        return are_moved and bool((tensor != tensor.flatten()[0]).any())
    if sum(earlier.batch == number for earlier in line.sightings) < _KEPT_INDICES:
        line.sightings.append(_Sighting(tensor, tensor, number))
    return False


def _is_fixed(line: _Line, rows: NodeLayout, index: Any) -> bool:
    is_sample = not rows.partition.is_whole
    positions, number = _positions(index, rows.length), _number_of_batch(line, rows)
    if positions is None or _is_right_for_any_nodes(rows, distinct := positions.unique()):
        return False
    if _is_of_a_split(rows, distinct):
        return True
    # What a step computes from the batch is the same whenever the nodes are, and a pattern is so in any case.
    must_be_kept = not is_sample or _is_pattern(positions, distinct, rows.length)
    for earlier in line.sightings:
        is_equal = earlier.batch != number and torch.equal(earlier.positions, distinct)
        if is_equal and (not must_be_kept or _is_same_memory(earlier.given, index)):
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


def _is_right_for_any_nodes(rows: NodeLayout, distinct: Tensor) -> bool:
    """All rows, the first of the seeds, or rows that `seeds_first` has left in their places."""
    if len(distinct) == rows.length:
        return True
    has_seeds = rows.seeds is not None or rows.partition.num_seeds is not None
    if has_seeds and len(distinct) == int(distinct[-1]) + 1 <= rows.num_seeds:
        return True
    if not rows.partition.is_whole:
        return False
    return torch.equal(ids_of(rows.partition.on_host.places(distinct), rows.length), distinct)


def _is_of_a_split(rows: NodeLayout, ids: Tensor) -> bool:
    """Whether these are the ids that one of the graph's masks selects, or so many of them as chance would not give."""
    graph = rows.graph
    for mask in (graph.node_mask(f"{split}_mask") for split in SPLITS):
        if mask is None or len(ids) <= _FEW:
            continue
        if not mask[graph.node_rows(slots_of(ids, graph.num_nodes))].all():
            continue
        # A split may be the graph's first ids, so its share is taken among those up to the highest.
        share = mask[graph.node_rows(slots_of(torch.arange(int(ids[-1]) + 1), graph.num_nodes))].float().mean()
        if mask.count_nonzero() == len(ids) or len(ids) * math.log(share) < math.log(_CHANCE):
            return True
    return False


def _is_pattern(positions: Tensor, distinct: Tensor, length: int) -> bool:
    """Such as `torch.arange(k)`, or anything else that a step might build from the number of rows alone."""
    is_few = min(len(distinct), length - len(distinct)) <= _FEW
    return is_few or positions.ndim > 1 or len(distinct.diff().unique()) == 1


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
            if isinstance(target, ShardedTensor) and dim == target.row_dim and _is_watched(target.rows, index):
                is_watched = True
                watch_index(target.rows, index)
        try:
            return (rule or FALLBACKS["gather"])(func, *args, **kwargs)
        except IndexError as error:
            if is_watched and ADVICE not in str(error):
                error.args = (f"{error} {ADVICE}",)
            raise

    return watched


ROW_WATCHERS.append(_watch_rows)
RULES.update({function: _watching(RULES.get(function)) for function in INDEXING})
