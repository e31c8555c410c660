"""Compiling kernels, caching them on disk, and handing them tensors."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import torch
from numba.core.caching import FunctionCache, IndexDataCacheFile
from torch import Tensor

NUMBA_DEVICES = {"cpu"}
_MOST_NARROW_IDS = 2**31


def runs_numba(tensor: Tensor) -> bool:
    """Whether kernels serve this tensor's device, rather than plain torch."""
    return tensor.is_cpu and "cpu" in NUMBA_DEVICES


def as_array(tensor: Tensor | None) -> Any:
    """A contiguous NumPy view. Numba has no bf16, so that travels as int16."""
    if tensor is None:
        return None
    if tensor.dtype is torch.bfloat16:
        tensor = tensor.view(torch.int16)
    return tensor.contiguous().numpy(force=True)


def index_dtype(size: int) -> torch.dtype:
    """The narrowest dtype for ids in `range(size)`."""
    return torch.int32 if size <= _MOST_NARROW_IDS else torch.int64


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function for kernels to call, which LLVM inlines. It cannot allocate."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(function, forceinline=True, error_model="numpy", **options)


def kernel(function: Callable[..., Any], allocates: bool = True) -> Callable[..., Any]:
    """A serial function that releases the GIL, compiled on its first call with each set of argument types."""
    dispatcher = numba.njit(function, nogil=True, error_model="numpy", no_cfunc_wrapper=True, _nrt=allocates)
    with contextlib.suppress(RuntimeError):  # no folder is writable
        dispatcher._cache = _Cache(function)
    return dispatcher


def lean_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """One that cannot allocate, and so spares the atomic count of references each time that it names an array."""
    return kernel(function, allocates=False)


class _Cache(FunctionCache):
    """Numba's cache, with files named after the signature, the processor and all source that it may call.

    The stock cache misses changes to helpers in other files. It also numbers a function's files in order of
    arrival, so ranks that compile different signatures at once can each end up with the other's code.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        self._select(sig, target_context.codegen())
        return super().load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        self._select(sig, data.codegen)
        with contextlib.suppress(OSError):  # a full disk costs only a compilation
            super().save_overload(sig, data)

    def _select(self, sig: Any, codegen: Any) -> None:
        key = repr(
            (
                sig,
                codegen.magic_tuple(),
                numba.__version__,
                _source_digest(Path(self._py_func.__code__.co_filename).parent),
            )
        )
        name = f"{self._impl.filename_base}.{hashlib.sha256(key.encode()).hexdigest()[:24]}"
        self._cache_file = IndexDataCacheFile(self.cache_path, name, source_stamp=None)


@functools.cache
def _source_digest(folder: Path) -> str:
    sources = sorted({*Path(__file__).parent.rglob("*.py"), *folder.glob("*.py")})
    callable_sources = [path for path in sources if not _is_python_side(path)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in callable_sources)).hexdigest()


def _is_python_side(path: Path) -> bool:
    """Whether it is one of the package's files that no Numba kernel draws on: a Triton form, or a choice of a form."""
    package = Path(__file__).parent
    return path.parent.parent == package and (path.name in ("gpu.py", "function.py") or path.parent.name == "gpu")
