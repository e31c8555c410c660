"""One switch that lowers every size threshold, so that the tests' small graphs reach the code of large ones.

`LOW_THRESHOLDS=1 pytest ...` turns it on in every process. `with lowered():` turns it on for a while in one, apart from
the sizes that are compiled into kernels. Where it can, a value leaves some of the tests' tensors on either side of it.
"""

import importlib
import os
import sys
import zlib
from contextlib import ExitStack, contextmanager
from importlib.machinery import PathFinder, SourceFileLoader
from unittest import mock

from support import ROOT

IS_ON = os.environ.get("LOW_THRESHOLDS") == "1"
THREADS = 2  # One thread would split no work.


def _by_module(package, table):
    return {f"{package}.{module}": values for module, values in table.items()}


LOWERED = _by_module(
    "lightning_scalegnn",
    {
        "batch.tensors": {"MIN_LENGTH": 20},
        "cli.task": {"_RUN": 16},
        "comm.averaging": {"MIN_BUCKET": 64, "_MAX_BUCKET": 256},
        "comm.group": {"_SMALL_BYTES": 64},
        "comm.hierarchy": {"_STAGE_BYTES": 128},
        "comm.mailbox": {"MIN_BYTES": 64},
        "comm.mpi.process_group": {"MESSAGE_BYTES": 256},
        "embedding.checkpoint": {"_CHUNK_BYTES": 512},
        "embedding.rows": {"_ROUND_BYTES": 512},
        "embedding.table": {"_FILLED_AT_ONCE": 128},
        "graph.graph": {"_SCANNED_ENTRIES": 64},
        "graph.lookup": {"_PROBED_EDGES": 64, "_RUN": 64},
        "graph.statistics": {"_RUN_VALUES": 64, "_SAMPLE_VALUES": 512, "_SAMPLE_ROWS": 32},
        "graph.store.admission": {"SMALL_BYTES": 256},
        "graph.store.format": {"RUN_BYTES": 256},
        "graph.store.verification": {"_BLOCK_BYTES": 256},
        "graph.stored": {"_PROBED_EDGES": 32},
        "graph.times": {"_PROBED": 32},
        "graph.validation": {"_CHUNK": 64},
        "io.archives": {"BLOCK": 256},
        "io.arrays": {"RUN_VALUES": 64},
        "io.limits": {"_UNCHECKED_BYTES": 256},
        "io.tabular.files": {"CHUNK": 64},
        "io.tabular.ids": {"RUN": 16},
        "io.tabular.parquet": {"BATCH_BYTES": 512, "BATCH_ROWS": 16},
        "io.writer.sorter": {"FAN_OUT": 3},
        "layers.cell_list": {"_CANDIDATES": 64, "_CENTRES": 8},
        "ops.chunked.memory": {"CHUNK_BYTES": {"cpu": 1024, "device": 1024}},
        "ops.chunked.products": {"_LEAST_INPUTS": 4},
        "ops.spmm": {"MIN_CHUNK_BYTES": 16, "MIN_CHUNK_WIDTH": 1},
        "paging.offloader": {"_LEAST_HOLES": 4096, "_LEAST_WINDOW": 256, "_LARGEST_FILE_CHUNK": 4096},
        "paging.operators": {"_NOTABLE_BYTES": 256},
        "paging.pinned": {"_LEAST_BYTES": 1024},
        "paging.scratch": {"_SHARED_FILE": 4096},
        "planner.inputs": {"_PROBED_NODES": 16},
        "ranking": {"_ITEMS": 16, "_SCORES": 128, "_GROUP": 2},
        "sampling.device_expansion": {"_MOST_ROOM": 64, "_SPARE_BYTES": 64},
        "sampling.expansion": {"_FEW_EDGES": 32},
        "sampling.neighbour_options": {"_RUN": 64},
        "sampling.relations": {"_RUN": 64},
        "sampling.subset": {"_SCANNED_AT_ONCE": 16},
        "graph.checksums": {"PIECE_BYTES": 256},
        "session.feed": {"_QUICK_SECONDS": 0.0},
        "strategy.predictions": {"_GROUP_BYTES": 256},
        "session.report": {"_FEW_ROWS": 4},
        "session.sharing": {"MIN_BYTES": 256},
        "session.table_choice": {"LARGE": 2048},
        "session.tensors": {"_HOLES": 4096},
        "lazy.passes.repeats": {"NARROW": 4},
        "lazy.graph": {"MAX_DEPTH": 6},
        "tensor.recording": {"_LEAST_FEATURES": 2},
        "tensor.mirror": {"_SWEPT_EVERY": 2},
        "tensor.rules.fusion": {"_LARGEST_WEIGHT": 300},
        "tensor.rules.row_maps": {"_LARGEST_OPERAND": 16},
        "utils.device": {"_UPLOADED_AT_ONCE": 256},
    },
) | _by_module(
    "scalegnn_kernels",
    {
        "attention.cpu": {"_MAX_PART_ENTRIES": 32},
        "attention.function": {"_MAX_TRITON_CHANNELS": 64},
        "attention.reference": {"_GATHER_LIMIT": 256},
        "buffers": {"MIN_BYTES": 64},
        "clustering": {"_MOST_GROUPS": 4},
        "cut.cutter": {"_PIECE": 16, "_RUN": 16},
        "cut.function": {"_PART_ENTRIES": 32},
        "dense.function": {"MIN_WORK": 64, "MIN_SIDE": 2, "MIN_ROWS_TO_TRANSPOSE": 8, "_FEW_INPUTS": 4},
        "formulas.function": {"LEAST_VALUES": 2048, "_EDGES_OF_A_SUM": 16},
        "formulas.reference": {"_GATHER_LIMIT": 4096},
        "fused.function": {"_MAX_TRITON_WIDTH": 64},
        "masks.function": {"_LEAST_RUN": 4, "_MOST_RUNS": 4},
        "neighbours.function": {"_MOST_CHUNKS": 8, "_MOST_SHORTLISTED": 32},
        "neighbours.hubs": {"HUB": 8, "SHARING_HUB": 16, "SPLIT": 8},
        "maxima.reference": {"_GATHER_LIMIT": 256},
        "product.cpu": {"_CACHED_BYTES": 256},
        "product.panels": {"_CACHE_BYTES": 2048, "_LEAST_REUSE": 1},
        "product.reference": {"_GATHER_LIMIT": 256},
        "threads": {"MIN_PART_WORK": 64},
    },
)
# A kernel is compiled with these, or anew for each shape because of them.
COMPILED = _by_module(
    "scalegnn_kernels",
    {
        "attention.cpu": {"_SPECIALISED_FROM": 4096},
        "fused.cpu": {"_BLOCK_ROWS": 8},
        "dense.cpu": {"_BLOCK_DEPTH": 8},
        "attention.gpu": {"_SHIFTS_AT_ONCE": 256},
        "fused.gpu": {"_MOST_WARPS": 2},
        "gpu.picks": {"LEAST_ELEMENTS": 256, "_FIRST_HEAT": 1024},
        "moments.gpu": {"_MAX_BLOCKS": 4, "_MIN_ROWS": 16},
        "gather.gpu": {"_TILE": 16, "_MAX_PROGRAMS": 2},
        "growing.gpu": {"_MAX_PROGRAMS": 2},
        "jit": {"_MOST_NARROW_IDS": 48},
        "moments.cpu": {"BLOCK_ROWS": 8},
        "permutation.cpu": {"_BATCH": 16},
        "probing": {"GROUP": 4},
        "walking.cpu": {"_IN_FLIGHT": 4},
    },
)


@contextmanager
def lowered():
    """In this process. Every rank of a job must enter it."""
    import torch

    modules = {name: importlib.import_module(name) for name in LOWERED}
    ours = [
        vars(module)
        for name, module in list(sys.modules.items())
        if name.startswith(("lightning_scalegnn", "scalegnn_kernels"))
    ]
    changes = [
        (names, name, value)
        for module, values in LOWERED.items()
        for name, value in values.items()
        for names in ours
        if names.get(name) is getattr(modules[module], name)  # also where it was imported to
    ]
    with ExitStack() as undo:
        for names, name, value in changes:
            undo.enter_context(_replaced(names, name, value))
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(THREADS)
        yield


@contextmanager
def _replaced(names, name, value):
    if isinstance(value, dict):  # `small_chunks` changes the same object.
        with mock.patch.dict(names[name], value):
            yield
        return
    old, names[name] = names[name], value
    try:
        yield
    finally:
        names[name] = old


class _Lowering(SourceFileLoader):
    """Lowers a module's thresholds as it is imported, so before another module or a compiler reads them."""

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name not in LOWERED and name not in COMPILED:
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module):
        super().exec_module(module)
        vars(module).update(LOWERED.get(self.name, {}) | COMPILED.get(self.name, {}))


def lower_if_asked():
    """In this process, which has yet to import Numba and the package, and in all that it starts."""
    if not IS_ON or _Lowering in sys.meta_path:
        return
    assert "numba" not in sys.modules and "lightning_scalegnn" not in sys.modules
    sys.meta_path.insert(0, _Lowering)
    # Numba's cache does not know the values that a kernel was compiled with.
    cache = ROOT / "tests" / "__pycache__" / f"kernels-{zlib.crc32(repr(COMPILED).encode()):x}"
    os.environ["NUMBA_CACHE_DIR"] = str(cache)
    first = [str(ROOT / "tests" / "support" / "startup"), str(ROOT / "tests")]
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([*first, *given]))
