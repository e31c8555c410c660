"""An open-addressing hash table over strings that lie elsewhere, as Arrow lays them out.

A bucket is 0, or holds the top of a string's hash above its node plus 1.
"""

import numpy as np

from scalegnn_kernels.jit import helper, kernel
from scalegnn_kernels.vectors import prefetch

NODE_BITS = 40
NODE_MASK = (1 << NODE_BITS) - 1
GROUP = 64  # strings whose cache misses overlap


@helper
def _hash(content: np.ndarray, start: int, stop: int) -> np.int64:
    state = np.uint64(0xCBF29CE484222325)
    for position in range(start, stop):
        state = (state ^ np.uint64(content[position])) * np.uint64(0x100000001B3)
    state = (state ^ (state >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return np.int64((state ^ (state >> np.uint64(29))) >> np.uint64(1))


@helper
def _candidate(buckets: np.ndarray, bucket: int, code: int) -> int:
    """The first bucket from `bucket` on that is empty or has the top of `code`."""
    bucket &= len(buckets) - 1
    while buckets[bucket] != 0 and buckets[bucket] >> NODE_BITS != code >> NODE_BITS:
        bucket = (bucket + 1) & (len(buckets) - 1)
    return bucket


@helper
def _equal(left: np.ndarray, start: int, stop: int, right: np.ndarray, right_start: int, right_stop: int) -> bool:
    if stop - start != right_stop - right_start:
        return False
    difference = 0
    for step in range(stop - start):
        difference |= left[np.uint64(start + step)] ^ right[np.uint64(right_start + step)]
    return difference == 0


@kernel
def insert_all(buckets: np.ndarray, offsets: np.ndarray, content: np.ndarray, first: int = 0) -> tuple[int, int]:
    """Insert the nodes from `first` on. Returns the first that repeats a string and the one it repeats, or -1 twice."""
    codes = np.empty(GROUP, np.int64)
    for base in range(first, len(offsets) - 1, GROUP):
        size = min(GROUP, len(offsets) - 1 - base)
        for i in range(size):
            codes[i] = _hash(content, offsets[base + i], offsets[base + i + 1])
            prefetch(buckets, codes[i] & (len(buckets) - 1))
        for i in range(size):
            node, bucket = base + i, _candidate(buckets, codes[i], codes[i])
            while buckets[bucket] != 0:
                other = (buckets[bucket] & NODE_MASK) - 1
                if _equal(content, offsets[node], offsets[node + 1], content, offsets[other], offsets[other + 1]):
                    return node, other
                bucket = _candidate(buckets, bucket + 1, codes[i])
            buckets[bucket] = (codes[i] & ~NODE_MASK) | (node + 1)
    return -1, -1


@kernel
def find_all(
    buckets: np.ndarray,
    offsets: np.ndarray,
    content: np.ndarray,
    key_offsets: np.ndarray,
    keys: np.ndarray,
    nodes: np.ndarray,
) -> None:
    """Write each key's node, or -1. A bucket, its offset and its bytes are three misses, so each has its own loop."""
    codes, found = np.empty(GROUP, np.int64), np.empty(GROUP, np.int64)
    for base in range(0, len(nodes), GROUP):
        size = min(GROUP, len(nodes) - base)
        for i in range(size):
            codes[i] = _hash(keys, key_offsets[base + i], key_offsets[base + i + 1])
            prefetch(buckets, codes[i] & (len(buckets) - 1))
        for i in range(size):
            found[i] = _candidate(buckets, codes[i], codes[i])
            prefetch(offsets, (buckets[found[i]] & NODE_MASK) - 1)
        for i in range(size):
            node = max(0, (buckets[found[i]] & NODE_MASK) - 1)
            prefetch(content, offsets[node])
            prefetch(content, offsets[node + 1] - 1)  # a string often crosses into the next cache line
        for i in range(size):
            start, stop, bucket = key_offsets[base + i], key_offsets[base + i + 1], found[i]
            node = (buckets[bucket] & NODE_MASK) - 1
            while node >= 0 and not _equal(keys, start, stop, content, offsets[node], offsets[node + 1]):
                bucket = _candidate(buckets, bucket + 1, codes[i])
                node = (buckets[bucket] & NODE_MASK) - 1
            nodes[base + i] = node
