"""Writing a store from streams of nodes and edges, in bounded memory."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from lightning_scalegnn.graph.store.reader import Store
from lightning_scalegnn.graph.typed import EdgeType, blamed_on
from lightning_scalegnn.io.source import Source, TypedSource
from lightning_scalegnn.io.writer.held_out import held_out_pairs
from lightning_scalegnn.io.writer.part import Job, PartWriter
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
) -> Store:
    """Write the store `out`, which appears only once it is whole.

    Args:
        source: The graph, or a function that opens it, given a scratch folder on the store's disk.
        undirected: Add the reverse of each edge that has none, after the original edges. Edges between two types
            get an edge type of reverses, `rev_<name>`.
        dtype: What `x` is stored as: fp32, fp16 or bf16. By default it keeps its dtype.
        force: Replace a store that is at `out`.
    """
    if dtype is not None and dtype not in (*FEATURE_DTYPES, *FEATURE_DTYPES.values()):
        raise ValueError(f"`dtype` is {dtype!r}, but must be one of {list(FEATURE_DTYPES)}.")
    out = Path(out).expanduser().resolve()
    with staged(out, force) as (folder, scratch):
        job = Job(scratch, FEATURE_DTYPES[dtype] if isinstance(dtype, str) else dtype, progress)
        graph = source if isinstance(source, Source | TypedSource) else source(scratch)
        if not any(
            part.num_nodes > 0 for part in (graph.nodes.values() if isinstance(graph, TypedSource) else [graph])
        ):
            raise ValueError("The graph has no nodes. Give it features `x`, or set `num_nodes`.")
        if isinstance(graph, TypedSource):
            _write_typed(graph, folder, job, undirected)
        else:
            _write_plain(graph, folder, job, undirected)
    return Store(out)


def _write_plain(source: Source, folder: Path, job: Job, undirected: bool) -> None:
    writer = PartWriter(source, folder, job, undirected=undirected)
    writer.write_nodes()
    writer.write_pairs()
    for ends in held_out_pairs(writer.pairs) if source.holds_out else ():
        writer.hold_out(ends)
    writer.write_edges()
    writer.finish([_reverses_note(writer.added_edges, undirected)])


def _write_typed(source: TypedSource, folder: Path, job: Job, undirected: bool) -> None:
    root = PartWriter(Source(0, (), (), constants=source.constants, notes=source.notes), folder, job, edges=False)
    nodes = {kind: root.part(part, edges=False) for kind, part in source.nodes.items()}
    for name, writer in nodes.items():
        with blamed_on(name):
            writer.write_nodes()
            writer.finish()

    given = {
        kind: root.part(part, undirected=undirected and kind[0] == kind[2]) for kind, part in source.relations.items()
    }
    for kind, writer in given.items():
        with blamed_on(kind):
            writer.write_pairs()
        for ends in held_out_pairs(writer.pairs) if writer.source.holds_out else ():
            writer.hold_out(ends)
            if mirror := _mirror(kind, given):
                given[mirror].hold_out(ends.flip(0))
    added = {}
    for kind, writer in given.items():
        reverse = None
        if undirected and kind[0] != kind[2] and not _mirror(kind, given):
            flipped = Source(writer.num_sources, (), (), num_sources=writer.num_nodes)
            reverse = added[_reversed(kind)] = root.part(flipped)
        with blamed_on(kind):
            writer.write_edges(reverse)
            writer.finish()
            if reverse:
                reverse.write_edges()
                reverse.finish()

    count = sum(writer.added_edges for writer in given.values()) + sum(writer.num_edges for writer in added.values())
    root.finish(
        [_reverses_note(count, undirected)],
        node_types=[[kind, writer.folder.name] for kind, writer in nodes.items()],
        edge_types=[[kind, writer.folder.name] for kind, writer in (given | added).items()],
    )


def _reversed(kind: EdgeType) -> EdgeType:
    return kind[2], f"rev_{kind[1]}", kind[0]


def _mirror(kind: EdgeType, kinds: Iterable[EdgeType]) -> EdgeType | None:
    """The edge type that holds the reverses of this one, going by PyG's names."""
    return next((other for other in kinds if other == _reversed(kind) or kind == _reversed(other)), None)


def _reverses_note(added: int, undirected: bool) -> str:
    if added:
        return f"Added {added:,} reverse edge{'s' * (added > 1)}."
    if undirected:
        return "Added no reverse edges: every edge has its reverse already."
    return "Added no reverse edges: the edges are stored as given. `--undirected` adds those that are missing."
