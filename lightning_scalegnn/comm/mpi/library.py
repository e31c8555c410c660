"""Loads MPI, and tells whether an MPI launcher started this process."""

import ctypes
import functools
import os
import sys
from types import ModuleType, TracebackType

import torch

# What `mpiexec` of Open MPI, and of MPICH and its descendants, calls a rank, the world's size and their local forms.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
_ANY_LAUNCHER = ("OMPI_COMM_", "PMI_", "PMIX_", "PALS_", "MV2_COMM_")


def under_mpiexec() -> tuple[int, ...] | None:
    """This rank, the world's size, and the same within this host."""
    names = next((names for names in _LAUNCHERS if all(name in os.environ for name in names)), None)
    return names and tuple(int(os.environ[name]) for name in names)


def may_be_launched() -> bool:
    return any(name.startswith(_ANY_LAUNCHER) for name in os.environ)


@functools.cache
def load() -> ModuleType:
    """mpi4py's `MPI`. From then on an uncaught error aborts the job, where it would wait for the other ranks."""
    try:
        from mpi4py import MPI, run
    except (ImportError, RuntimeError) as error:
        missing = "mpi4py" if isinstance(error, ModuleNotFoundError) else "an MPI library for mpi4py"
        raise ImportError(
            f"MPI needs {missing}, which cannot be loaded. Install the extra `mpi`, or `pip install mpi4py`; and load "
            "your cluster's MPI module, or on a workstation `pip install mpich`."
        ) from error
    if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
        raise RuntimeError(
            f"MPI was started at thread level {MPI.Query_thread()}, but several threads take turns to call it. Leave "
            '`mpi4py.rc.thread_level` at "multiple", or load an MPI library that was built with threads.'
        )
    earlier = sys.excepthook

    def abort_at_exit(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        earlier(kind, error, traceback)
        run.set_abort_status(1)

    sys.excepthook = abort_at_exit
    return MPI


@functools.cache
def takes_gpu_buffers() -> bool:
    """`SCALEGNN_CUDA_AWARE_MPI` decides for a library that cannot be asked."""
    if (stated := os.environ.get("SCALEGNN_CUDA_AWARE_MPI")) is not None:
        return stated == "1"
    compiled = ctypes.CDLL(load().__file__)
    # torch calls AMD's GPUs "cuda" too. Open MPI and MPICH each have their own word for them.
    queries = [f"MPIX_Query_{kind}_support" for kind in (("rocm", "hip") if torch.version.hip else ("cuda",))]
    return any(getattr(compiled, query)() for query in queries if hasattr(compiled, query))
