"""Importing this spares test processes the work that each would repeat. The ranks are forked from one that has."""

import fcntl
import gc
from pathlib import Path

from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher
from numba.core.registry import cpu_target
from torch_geometric.nn import SAGEConv

import lightning_scalegnn  # noqa: F401

_compile = Dispatcher.compile


def _compile_in_turn(dispatcher, signature):
    """Eight ranks on two cores would each compile a kernel. This way one does, and the others find it on disk."""
    if not (folder := dispatcher._cache.cache_path):
        return _compile(dispatcher, signature)
    name = f"{dispatcher.py_func.__module__}.{dispatcher.py_func.__name__}.lock"
    with global_compiler_lock, Path(folder, name).open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            return _compile(dispatcher, signature)
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # Closing would not free it while a forked child has the file.


Dispatcher.compile = _compile_in_turn
cpu_target.target_context.refresh()  # Numba's first call would do this.
# PyG generates a class's `propagate` for its first instance. After `aggr="lstm"`, no `SAGEConv` would take `adj_t`.
SAGEConv(1, 1)
gc.freeze()  # Collections then skip the objects that the imports made.
