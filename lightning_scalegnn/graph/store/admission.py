"""The check before a store is trained on. The kernels trust its ids, so one wrong value would crash or mislead them."""

import hashlib
from contextlib import ExitStack, suppress
from typing import IO

from lightning_scalegnn.graph.store.format import manifest_checksum
from lightning_scalegnn.graph.store.reader import Store
from lightning_scalegnn.graph.store.verification import check_arrays
from lightning_scalegnn.utils.locks import lock
from lightning_scalegnn.utils.paths import cache_folder

SMALL_BYTES = 64 << 20  # So much is read each time.
_PASSED, _FAILED = "passed\n", "failed\n"


def admit(store: Store) -> None:
    """Raise a `ValueError` if the store is damaged. A large one is read once for each state of its files."""
    arrays = [array for part in store.with_parts() for array in part.arrays.values()]
    if sum(array.nbytes for array in arrays) <= SMALL_BYTES:
        return check_arrays(store, floats=True)
    if sum(array.nbytes for array in arrays if not array.is_floating_point()) <= SMALL_BYTES:
        return check_arrays(store, floats=False)
    with ExitStack() as turn:
        try:
            record = turn.enter_context(_open_record(store))
            lock(record)  # One process reads the store, and the others wait for its verdict.
            record.seek(0)
            verdicts = record.read()
        except (OSError, RuntimeError):  # There is no cache to write to, or no home.
            return check_arrays(store, floats=False)
        if not verdicts:
            return _check_and_record(store, record)
    if _PASSED not in verdicts:  # The fault may have been the network's. These processes need not take turns.
        with _open_record(store) as record:
            _check_and_record(store, record)


def _check_and_record(store: Store, record: IO[str]) -> None:
    try:
        check_arrays(store, floats=False)
    except ValueError:
        _append(record, _FAILED)
        raise
    _append(record, _PASSED)


def _append(record: IO[str], verdict: str) -> None:
    with suppress(OSError), record:  # A full home folder only costs the next job its time.
        record.write(verdict)


def _open_record(store: Store) -> IO[str]:
    """Its name changes if any of the store's files is written to or replaced."""
    files = [(part.path / f"{name}.bin").stat() for part in store.with_parts() for name in part.arrays]
    stamps = [(file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns) for file in files]
    state = repr((str(store.path), manifest_checksum(store.manifest), stamps))
    folder = cache_folder() / "checked"
    folder.mkdir(parents=True, exist_ok=True)
    return (folder / hashlib.sha256(state.encode()).hexdigest()[:32]).open("a+")
