"""Checks a store's contents, in bounded memory."""

import zlib
from collections.abc import Iterator

import torch
from torch import Tensor
from tqdm import tqdm

from lightning_scalegnn.graph.store.format import REPAIR, as_bytes, spans
from lightning_scalegnn.graph.store.reader import Store
from lightning_scalegnn.graph.store.summary import longest
from scalegnn_kernels.hashing import stream_in_torch


def verify(store: Store, progress: bool = False) -> None:
    """Raise a `ValueError` that names the first fault, if there is one."""
    for part in store.with_parts():
        for faults in (_wrong_checksums(part, progress), _wrong_shapes(part), _wrong_edges(part)):
            if fault := next(faults, None):
                raise ValueError(f"The store {store.path} is damaged: {_place(part, store)}{fault}. {REPAIR}")


def _place(part: Store, store: Store) -> str:
    return "" if part is store else f"in {part.path.relative_to(store.path)}, "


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
    steps = (offsets[start : stop + 1].diff() for start, stop in spans(len(offsets) - 1))
    return offsets[[0, -1]].tolist() == [0, end] and all(step.min() >= 0 for step in steps)


def _wrong_edges(store: Store) -> Iterator[str]:
    loops = balance = 0
    for start, stop in spans(store.num_edges, 32):
        first = max(start - 1, 0)  # Runs overlap by one entry, so that every neighbouring pair is compared.
        entries, ids, sources = torch.arange(first, stop), store.edge_ids[first:stop].long(), store.indices[first:stop]
        rows = torch.searchsorted(store.indptr, entries, right=True) - 1
        if int(sources.min()) < 0 or int(sources.max()) >= store.num_sources:
            yield f"indices.bin holds a slot outside the range 0 to {store.num_sources - 1}"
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
