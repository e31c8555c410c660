"""Checks a store's contents, in bounded memory."""

import zlib
from collections.abc import Iterator

import torch
from torch import Tensor
from tqdm import tqdm

from lightning_scalegnn.graph.store.format import REPAIR, as_bytes, spans
from lightning_scalegnn.graph.store.reader import Store
from scalegnn_kernels.hashing import stream_in_torch


def verify(store: Store, progress: bool = False) -> None:
    """Raise a `ValueError` that names the first fault, if there is one."""
    for faults in (_wrong_checksums(store, progress), _wrong_shapes(store), _wrong_edges(store)):
        if fault := next(faults, None):
            raise ValueError(f"The store {store.path} is damaged: {fault}. {REPAIR}")


def _wrong_checksums(store: Store, progress: bool) -> Iterator[str]:
    total = sum(array.nbytes for array in store.arrays.values())
    with tqdm(desc="Verifying", total=total, unit="B", unit_scale=True, leave=False, disable=not progress) as bar:
        for name, array in store.arrays.items():
            data, checksum = as_bytes(array), 0
            for start, stop in spans(len(data)):
                checksum = zlib.crc32(data[start:stop].data, checksum)
                bar.update(stop - start)
            if checksum != store.manifest["arrays"][name]["crc32"]:
                yield f"{name}.bin does not match its checksum"


def _wrong_shapes(store: Store) -> Iterator[str]:
    nodes, edges, arrays = store.num_nodes, store.num_edges, store.arrays
    lengths = {"indptr": nodes + 1, "indices": edges, "edge_ids": edges}
    lengths |= {"id_offsets": nodes + 1} if "id_offsets" in arrays else {"ids": nodes}
    for entry in store.manifest["attributes"]:
        if entry["kind"] in ("node", "edge"):
            lengths[entry["array"]] = nodes if entry["kind"] == "node" else edges
    for name, length in lengths.items():
        if name in arrays and len(arrays[name]) != length:
            yield f"{name}.bin has {len(arrays[name])} rows, but should have {length}"
    for name, end in (("indptr", edges), ("id_offsets", len(arrays.get("ids", ())))):
        if name in arrays and not _rises(arrays[name], end):
            yield f"{name}.bin does not rise from 0 to {end}"


def _rises(offsets: Tensor, end: int) -> bool:
    steps = (offsets[start : stop + 1].diff() for start, stop in spans(len(offsets) - 1))
    return offsets[[0, -1]].tolist() == [0, end] and all(step.min() >= 0 for step in steps)


def _wrong_edges(store: Store) -> Iterator[str]:
    loops = balance = 0
    for start, stop in spans(store.num_edges, 32):
        first = max(start - 1, 0)  # Runs overlap by one entry, so that every neighbouring pair is compared.
        entries, ids, sources = torch.arange(first, stop), store.edge_ids[first:stop].long(), store.indices[first:stop]
        rows = torch.searchsorted(store.indptr, entries, right=True) - 1
        if int(sources.min()) < 0 or int(sources.max()) >= store.num_nodes:
            yield f"indices.bin holds a slot outside the range 0 to {store.num_nodes - 1}"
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
