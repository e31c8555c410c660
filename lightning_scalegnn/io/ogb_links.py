"""The splits of OGB's link data sets, as pairs to predict."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.graph import EdgeType
from lightning_scalegnn.io.archives import Arrays
from lightning_scalegnn.io.arrays import ranges
from lightning_scalegnn.io.ogb_files import REPAIR, SPLITS, split_dicts
from lightning_scalegnn.io.source import Source


class LabelledPairs(NamedTuple):
    """Pairs with one label. Both ends have a row for each query, and broadcast against each other."""

    sources: np.ndarray
    targets: np.ndarray
    label: float


def add_pairs(source: Source, folder: Path) -> None:
    splits = split_dicts(folder)
    for split, given in splits.items():
        _attach(source, split, _blocks(given, _place(folder, split)), None)
    if "relation" in splits["train"]:  # Another relation may join the same two nodes, so such edges are no leak.
        source.holds_out = False
        source.notes.append("The pairs do not say which `relation` is to be predicted.")


def add_typed_pairs(relations: Mapping[EdgeType, Source], numbers: Mapping[EdgeType, int], folder: Path) -> None:
    """`numbers` are what the splits' `relation` calls the edge types."""
    for split, given in split_dicts(folder).items():
        place = _place(folder, split)
        blocks = _blocks(given, place)
        count = len(blocks[0].sources)
        keys: Arrays = {key: np.asarray(given.get(key, ())) for key in ("head_type", "relation", "tail_type")}
        if any(array.shape != (count,) for array in keys.values()) or any(len(b.sources) != count for b in blocks):
            raise ValueError(f"{place} needs `head_type`, `relation` and `tail_type` for each of its pairs. {REPAIR}")
        matches = np.zeros(count, np.int64)
        for edge_type, source in relations.items():
            is_own = (keys["head_type"] == edge_type[0]) & (keys["tail_type"] == edge_type[2])
            is_own &= keys["relation"] == numbers.get(edge_type, -1)
            matches += is_own
            if is_own.any():
                _attach(source, split, blocks, is_own.nonzero()[0])
        if (matches != 1).any():
            row = int((matches != 1).argmax())
            raise ValueError(
                f"{place} has a pair of the type {tuple(array[row].item() for array in keys.values())}, which should "
                f"fit one edge type and its `edge_reltype`, but fits {matches[row]}. {REPAIR}"
            )


def _place(folder: Path, split: str) -> str:
    return f"The split {SPLITS[split]!r} in {folder}"


def _blocks(given: Mapping[str, object], place: str) -> list[LabelledPairs]:
    """The positive pairs, and then the negative ones."""

    def ids(key: str, rows: int | None = None, width: int | None = None) -> np.ndarray:
        array = np.asarray(given[key])
        array = array[:, None] if array.ndim == 1 else array
        if array.size == 0 and not rows:
            return np.empty((0, width or 1), np.int64)
        fits = array.ndim == 2 and rows in (None, len(array)) and width in (None, array.shape[1])
        if not fits or array.dtype.kind not in "iu":
            raise ValueError(
                f"{place} has `{key}` as {array.dtype} of shape {list(array.shape)}, but should be node ids of shape "
                f"[{'any' if rows is None else rows}, {width or 'any'}]. {REPAIR}"
            )
        return array

    if "edge" in given:
        edges = {label: ids(key, width=2) for key, label in (("edge", 1), ("edge_neg", 0)) if key in given}
        return [LabelledPairs(ends[:, :1], ends[:, 1:], label) for label, ends in edges.items()]
    for source, target in (("source_node", "target_node"), ("head", "tail")):
        if source in given and target in given:
            sources = ids(source, width=1)
            targets = ids(target, len(sources), 1)
            blocks = [LabelledPairs(sources, targets, 1)]
            if f"{target}_neg" in given:
                blocks.append(LabelledPairs(sources, ids(f"{target}_neg", len(sources)), 0))
            if f"{source}_neg" in given:
                blocks.append(LabelledPairs(ids(f"{source}_neg", len(sources)), targets, 0))
            return blocks
    raise ValueError(
        f"{place} has the keys {list(given)}, but needs `edge`, `source_node` and `target_node`, or `head` and `tail`. "
        f"{REPAIR}"
    )


def _attach(source: Source, split: str, blocks: list[LabelledPairs], rows: np.ndarray | None) -> None:
    num_sources = source.num_nodes if source.num_sources is None else source.num_sources
    source.pairs[f"{split}_edge_label_index"] = Source(
        source.num_nodes, (), _runs(blocks, rows), num_sources=num_sources
    )
    source.holds_out = True


def _runs(blocks: list[LabelledPairs], rows: np.ndarray | None) -> Iterator[dict[str, Tensor]]:
    for sources, targets, label in blocks:
        for start, stop in ranges((len(sources if rows is None else rows), sources.shape[1] + targets.shape[1])):
            own = slice(start, stop) if rows is None else rows[start:stop]
            ends = np.stack([end.ravel() for end in np.broadcast_arrays(sources[own], targets[own])]).astype(np.int64)
            yield {"edge_index": torch.from_numpy(ends), "edge_label": torch.full(ends.shape[1:], label).float()}
