"""Writing a store from streams of nodes and edges, in bounded memory."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from lightning_scalegnn.graph import EdgeType
from lightning_scalegnn.graph.store.reader import Store
from lightning_scalegnn.graph.typed import blamed_on
from lightning_scalegnn.io.source import Source, TypedSource
from lightning_scalegnn.io.writer.part import Job, PartWriter
from lightning_scalegnn.io.writer.splits import RandomSplit
from lightning_scalegnn.io.writer.staging import staged

FEATURE_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def write_store(
    source: Source | TypedSource | Callable[[Path], Source | TypedSource],
    out: str | os.PathLike,
    *,
    undirected: bool = False,
    dtype: torch.dtype | str | None = None,
    force: bool = False,
    progress: bool = True,
    split: int | None = None,
    random_split: RandomSplit | None = None,
) -> Store:
    """Write the store `out`, which appears only once it is whole.

    Args:
        source: The graph, or a function that opens it, given a scratch folder on the store's disk.
        undirected: Add the reverse of each edge that has none at its time, after the original edges. Edges
            between two types get an edge type of reverses, `rev_<name>`.
        dtype: What `x` is stored as: fp32, fp16 or bf16. By default it keeps its dtype.
        force: Replace a store that is at `out`.
        split: Which column to keep of masks that have one for each of several splits.
        random_split: For a graph that has no split.
    """
    if dtype is not None and dtype not in (*FEATURE_DTYPES, *FEATURE_DTYPES.values()):
        raise ValueError(f"`dtype` is {dtype!r}, but must be one of {list(FEATURE_DTYPES)}.")
    out = Path(out).expanduser().resolve()
    with staged(out, force) as (folder, scratch):
        job = Job(scratch, FEATURE_DTYPES[dtype] if isinstance(dtype, str) else dtype, progress, split)
        graph = source if isinstance(source, Source | TypedSource) else source(scratch)
        node_sets = graph.nodes.values() if isinstance(graph, TypedSource) else [graph]
        if not any(nodes.num_nodes > 0 for nodes in node_sets):
            raise ValueError("The graph has no nodes. Give it features `x`, or set `num_nodes`.")
        if isinstance(graph, TypedSource):
            _write_typed(graph, folder, job, undirected, random_split)
        else:
            _write_plain(graph, folder, job, undirected, random_split)
    return Store(out)


def _write_plain(source: Source, folder: Path, job: Job, undirected: bool, split: RandomSplit | None) -> None:
    writer = PartWriter(source, folder, job, undirected=undirected)
    writer.write_nodes()
    _split([writer], job, split)
    writer.write_pairs()
    for pairs in writer.held_out_pairs():
        writer.hold_out(pairs)
    writer.write_edges()
    writer.finish([_reverses_note(writer.added_edges, undirected)])


def _write_typed(source: TypedSource, folder: Path, job: Job, undirected: bool, split: RandomSplit | None) -> None:
    root = PartWriter(Source(0, (), (), constants=source.constants, notes=source.notes), folder, job, edges=False)
    nodes = {node_type: root.part(own, edges=False) for node_type, own in source.nodes.items()}
    for node_type, writer in nodes.items():
        with blamed_on(node_type):
            writer.write_nodes()
    _split(list(nodes.values()), job, split)
    for node_type, writer in nodes.items():
        with blamed_on(node_type):
            writer.finish()

    given = {}
    for edge_type, relation in source.relations.items():
        given[edge_type] = root.part(relation, undirected=undirected and edge_type[0] == edge_type[2])
    for edge_type, writer in given.items():
        with blamed_on(edge_type):
            writer.write_pairs()
        for pairs in writer.held_out_pairs():
            writer.hold_out(pairs)
            if mirror := _mirror(edge_type, given):
                given[mirror].hold_out(pairs.flipped())
    added = {}
    for edge_type, writer in given.items():
        reverse = None
        if undirected and edge_type[0] != edge_type[2] and not _mirror(edge_type, given):
            flipped = Source(
                writer.num_sources, (), (), num_sources=writer.num_nodes, time_unit=writer.source.time_unit
            )
            reverse = added[_reversed(edge_type)] = root.part(flipped)
        with blamed_on(edge_type):
            writer.write_edges(reverse)
            writer.finish()
            if reverse:
                reverse.write_edges()
                reverse.finish()

    count = sum(writer.added_edges for writer in given.values()) + sum(writer.num_edges for writer in added.values())
    root.finish(
        [_reverses_note(count, undirected)],
        node_types=[[node_type, writer.folder.name] for node_type, writer in nodes.items()],
        edge_types=[[edge_type, writer.folder.name] for edge_type, writer in (given | added).items()],
    )


def _split(nodes: list[PartWriter], job: Job, split: RandomSplit | None) -> None:
    """The types that have labels are split, or else all."""
    if job.split is not None and not any(writer.has_picked for writer in nodes):
        raise ValueError(f"`--split` is {job.split}, but no mask has a column for each of several splits. Drop it.")
    if split is not None:
        for writer in [writer for writer in nodes if writer.node_rows("y") is not None] or nodes:
            writer.write_split(split)


def _reversed(edge_type: EdgeType) -> EdgeType:
    return edge_type[2], f"rev_{edge_type[1]}", edge_type[0]


def _mirror(edge_type: EdgeType, others: Iterable[EdgeType]) -> EdgeType | None:
    """The edge type that holds the reverses of this one, going by PyG's names."""
    return next((other for other in others if other == _reversed(edge_type) or edge_type == _reversed(other)), None)


def _reverses_note(added: int, undirected: bool) -> str:
    if added:
        return f"Added {added:,} reverse edge{'s' if added > 1 else ''}."
    if undirected:
        return "Added no reverse edges: every edge has its reverse already."
    return "Added no reverse edges: the edges are stored as given. `--undirected` adds those that are missing."
