"""Checks a store's contents, in bounded memory."""

import os
import zlib
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from lightning_scalegnn.graph.attributes import Kind
from lightning_scalegnn.graph.store.format import REPAIR, spans
from lightning_scalegnn.graph.store.reader import Store
from lightning_scalegnn.graph.store.summary import longest
from lightning_scalegnn.utils.memory import as_bytes
from scalegnn_kernels.hashing import stream_in_torch

_BLOCK_BYTES = 1 << 20  # It stays in the cache for the checksum and both bounds.
_Names = dict[Store, list[str]]  # of arrays, for each part


def verify(store: Store, progress: bool = False) -> None:
    """Raise a `ValueError` that names the first fault, if there is one."""
    arrays = {part: list(part.arrays) for part in store.with_parts()}
    with _bar(arrays, disable=not progress) as bar:
        _check(store, arrays, _mapped_blocks, bar)
    for part in arrays:
        _raise_first(_wrong_edges(part), part, store)


def check_arrays(store: Store, floats: bool) -> None:
    """The checksums, and that no id or offset leads outside an array, in one sequential pass.

    Args:
        floats: Also read the arrays of floats, which index nothing and are most of many stores.
    """
    arrays = {
        part: [name for name, array in part.arrays.items() if floats or not array.is_floating_point()]
        for part in store.with_parts()
    }
    with _bar(arrays, disable=None, delay=2) as bar:
        _check(store, arrays, _read_blocks, bar)


def _bar(arrays: _Names, disable: bool | None, delay: float = 0) -> tqdm:
    total = sum(part.arrays[name].nbytes for part, names in arrays.items() for name in names)
    return tqdm(desc="Verifying", total=total, unit="B", unit_scale=True, leave=False, disable=disable, delay=delay)


def _check(store: Store, arrays: _Names, blocks: Callable[[Store, str], Iterator[memoryview]], bar: tqdm) -> None:
    for part, names in arrays.items():
        for name in names:
            _raise_first(_wrong_values(part, name, blocks(part, name), bar), part, store)
        _raise_first(_wrong_shapes(part), part, store)
        _raise_first(_wrong_parts(part), part, store)


def _mapped_blocks(store: Store, name: str) -> Iterator[memoryview]:
    """What this `Store` holds, even if its folder has been replaced since."""
    data = as_bytes(store.arrays[name]).data
    return (data[start : start + _BLOCK_BYTES] for start in range(0, len(data), _BLOCK_BYTES))


def _read_blocks(store: Store, name: str) -> Iterator[memoryview]:
    """Pages that are read rather than mapped do not count as this process's memory."""
    with (store.path / f"{name}.bin").open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            yield memoryview(block)


def _raise_first(faults: Iterator[str], part: Store, store: Store) -> None:
    if fault := next(faults, None):
        place = "" if part is store else f"in {os.path.relpath(part.path, store.path)}, "
        raise ValueError(f"The store {store.path} is damaged: {place}{fault}. {REPAIR}")


def _wrong_values(store: Store, name: str, blocks: Iterator[memoryview], bar: tqdm) -> Iterator[str]:
    entry, checksum = store.manifest["arrays"][name], 0
    limit = {"indices": store.num_sources, "edge_ids": store.num_edges}.get(name)
    for number, block in enumerate(blocks):
        if limit is not None:
            ids = np.frombuffer(block, entry["dtype"])
            if ids.min() < 0 or int(ids.max()) >= limit:
                at = int(((ids < 0) | (ids.astype(np.int64) >= limit)).argmax())
                position = number * _BLOCK_BYTES // ids.itemsize + at
                yield f"{name}.bin holds {ids[at]} at position {position}, outside the range 0 to {limit - 1}"
        checksum = zlib.crc32(block, checksum)
        bar.update(len(block))
    if checksum != entry["crc32"]:
        yield f"{name}.bin does not match its checksum"


def _wrong_parts(store: Store) -> Iterator[str]:
    """Edges and pairs name the nodes of other parts."""
    sizes = {
        part: (store.num_sources, store.num_nodes) for kind, part, _ in store.attributes.values() if kind is Kind.PAIRS
    }
    for (source, _, target), part in store.relations.items():
        sizes[part] = store.nodes[source].num_nodes, store.nodes[target].num_nodes
    for part, (sources, targets) in sizes.items():
        if (part.num_sources, part.num_nodes) != (sources, targets):
            yield (
                f"{part.path.name} joins {part.num_sources} sources to {part.num_nodes} targets, but should join "
                f"{sources} to {targets}"
            )


def _wrong_shapes(store: Store) -> Iterator[str]:
    nodes, edges, arrays = store.num_nodes, store.num_edges, store.arrays
    lengths = {"indptr": nodes + 1, "indices": edges, "edge_ids": edges}
    lengths |= {"id_offsets": nodes + 1} if "id_offsets" in arrays else {"ids": nodes}
    ends = {"indptr": edges, "id_offsets": len(arrays.get("ids", ()))}
    lists = [entry for entry in store.manifest["attributes"] if entry["kind"] == "lists"]
    for entry in lists:
        lengths[entry["bounds"]], ends[entry["bounds"]] = nodes + 1, len(arrays[entry["array"]])
    for entry in store.manifest["attributes"]:
        if entry["kind"] in ("node", "edge"):
            lengths[entry["array"]] = nodes if entry["kind"] == "node" else edges
    for name, length in lengths.items():
        if name in arrays and len(arrays[name]) != length:
            yield f"{name}.bin has {len(arrays[name])} rows, but should have {length}"
    for name, end in ends.items():
        if name in arrays and not _rises(arrays[name], end):
            yield f"{name}.bin does not rise from 0 to {end}"
    for entry in lists:
        if (found := longest(arrays[entry["bounds"]])) != entry["longest"]:
            yield f"{entry['bounds']}.bin has a list of {found} ids at most, but its manifest says {entry['longest']}"


def _rises(offsets: Tensor, end: int) -> bool:
    values = offsets.numpy()  # compared, since a difference could overflow
    falls = ((values[start + 1 : stop + 1] < values[start:stop]).any() for start, stop in spans(len(values) - 1))
    return values[[0, -1]].tolist() == [0, end] and not any(falls)


def _wrong_edges(store: Store) -> Iterator[str]:
    loops = balance = 0
    for start, stop in spans(store.num_edges, 32):
        first = max(start - 1, 0)  # Runs overlap by one entry, so that every neighbouring pair is compared.
        entries, ids, sources = torch.arange(first, stop), store.edge_ids[first:stop].long(), store.indices[first:stop]
        rows = torch.searchsorted(store.indptr, entries, right=True) - 1
        if ((ids.diff() <= 0) & (rows.diff() == 0)).any():
            yield "edge_ids.bin does not ascend within a row"
        own = slice(start - first, None)
        loops += int((sources == rows)[own].sum())
        # A permutation has the same sum of hashes as the range, and almost nothing else has.
        balance += int((stream_in_torch(0, ids[own]) - stream_in_torch(0, entries[own])).sum())
    if balance % 2**64:
        yield "edge_ids.bin does not hold each edge's position once"
    if loops != store.summary["loops"]:
        yield f"it has {loops} loops, but its manifest says {store.summary['loops']}"
