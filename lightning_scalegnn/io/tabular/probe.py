"""An open-addressing hash table over strings that lie elsewhere, as Arrow lays them out.

A slot is 0, or holds the top of a string's hash above its node plus 1.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from scalegnn_kernels.jit import helper
from scalegnn_kernels.vectors import prefetch

NODE_BITS = 40
NODE_MASK = (1 << NODE_BITS) - 1
GROUP = 64  # strings whose cache misses overlap


def _kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """With Numba's own cache, which notices changes to this file."""
    dispatcher = numba.njit(function, nogil=True, error_model="numpy")
    with contextlib.suppress(RuntimeError):  # no folder is writable
        dispatcher.enable_caching()
    return dispatcher


@helper
def _hash(content: Any, start: int, stop: int) -> Any:
    state = np.uint64(0xCBF29CE484222325)
    for position in range(start, stop):
        state = (state ^ np.uint64(content[position])) * np.uint64(0x100000001B3)
    state = (state ^ (state >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return np.int64((state ^ (state >> np.uint64(29))) >> np.uint64(1))


@helper
def _candidate(slots: Any, slot: int, code: int) -> int:
    """The first slot from `slot` on that is empty or has the top of `code`."""
    slot &= len(slots) - 1
    while slots[slot] != 0 and slots[slot] >> NODE_BITS != code >> NODE_BITS:
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@helper
def _equal(left: Any, start: int, stop: int, right: Any, right_start: int, right_stop: int) -> bool:
    if stop - start != right_stop - right_start:
        return False
    difference = 0
    for step in range(stop - start):
        difference |= left[np.uint64(start + step)] ^ right[np.uint64(right_start + step)]
    return difference == 0


@_kernel
def insert_all(slots: Any, offsets: Any, content: Any) -> tuple[int, int]:
    """Fill empty `slots`. Returns the first node that repeats a string and the node it repeats, or -1 twice."""
    codes = np.empty(GROUP, np.int64)
    for base in range(0, len(offsets) - 1, GROUP):
        size = min(GROUP, len(offsets) - 1 - base)
        for i in range(size):
            codes[i] = _hash(content, offsets[base + i], offsets[base + i + 1])
            prefetch(slots, codes[i] & (len(slots) - 1))
        for i in range(size):
            node, slot = base + i, _candidate(slots, codes[i], codes[i])
            while slots[slot] != 0:
                other = (slots[slot] & NODE_MASK) - 1
                if _equal(content, offsets[node], offsets[node + 1], content, offsets[other], offsets[other + 1]):
                    return node, other
                slot = _candidate(slots, slot + 1, codes[i])
            slots[slot] = (codes[i] & ~NODE_MASK) | (node + 1)
    return -1, -1


@_kernel
def find_all(slots: Any, offsets: Any, content: Any, key_offsets: Any, keys: Any, nodes: Any) -> None:
    """Write each key's node, or -1. A slot, its offset and its bytes are three misses, so each has its own loop."""
    codes, found = np.empty(GROUP, np.int64), np.empty(GROUP, np.int64)
    for base in range(0, len(nodes), GROUP):
        size = min(GROUP, len(nodes) - base)
        for i in range(size):
            codes[i] = _hash(keys, key_offsets[base + i], key_offsets[base + i + 1])
            prefetch(slots, codes[i] & (len(slots) - 1))
        for i in range(size):
            found[i] = _candidate(slots, codes[i], codes[i])
            prefetch(offsets, (slots[found[i]] & NODE_MASK) - 1)
        for i in range(size):
            node = max(0, (slots[found[i]] & NODE_MASK) - 1)
            prefetch(content, offsets[node])
            prefetch(content, offsets[node + 1] - 1)  # a string often crosses into the next cache line
        for i in range(size):
            start, stop, slot = key_offsets[base + i], key_offsets[base + i + 1], found[i]
            node = (slots[slot] & NODE_MASK) - 1
            while node >= 0 and not _equal(keys, start, stop, content, offsets[node], offsets[node + 1]):
                slot = _candidate(slots, slot + 1, codes[i])
                node = (slots[slot] & NODE_MASK) - 1
            nodes[base + i] = node
