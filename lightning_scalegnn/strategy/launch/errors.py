"""Carries the exception of a forked or spawned rank to the caller, who can then catch it by its own type."""

import pickle
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from lightning_scalegnn.comm import CollectiveError
from lightning_scalegnn.utils import atomic


@contextmanager
def received() -> Iterator[Path]:
    """Around the ranks' lives, in the caller. It yields the folder for `sent`; a pipe could fill up and block them."""
    with TemporaryDirectory(prefix="scalegnn-errors-") as folder:
        try:
            yield Path(folder)
        except (ProcessRaisedException, ProcessExitedException):
            for path in sorted(Path(folder).glob("*.error"), key=lambda path: int(path.stem)):
                record, note = pickle.loads(path.read_bytes())
                if (error := _rebuilt(*record)) is not None:
                    error.add_note(note)
                    raise error from None
            raise


@contextmanager
def sent(folder: Path, rank: int) -> Iterator[None]:
    """In a rank. It must write before the others learn of the fault, since the first rank to exit ends them all."""
    try:
        yield
    except CollectiveError:  # only an echo of another rank's
        raise
    except Exception as error:
        pickled = b""
        with suppress(Exception):
            pickled = pickle.dumps(error)
        with suppress(OSError), atomic.writing(folder / f"{rank}.error") as path:
            record = pickled, _name(type(error)), id(type(error)), str(error)
            note = f"Rank {rank} raised it:\n{traceback.format_exc()}"
            path.write_bytes(pickle.dumps((record, note)))
        raise


def _rebuilt(pickled: bytes, name: str, address: int, message: str) -> Exception | None:
    with suppress(Exception):
        if str(error := pickle.loads(pickled)) == message:
            return error
    # Pickle fails on a local class, or one with arguments of its own. After a fork, a class keeps its address.
    classes = sorted((c for c in _subclasses(Exception) if _name(c) == name), key=lambda c: id(c) != address)
    return classes[0].__new__(classes[0], message) if classes else None


def _name(kind: type) -> str:
    return f"{kind.__module__.replace('__mp_main__', '__main__')}.{kind.__qualname__}"


def _subclasses(base: type[Exception]) -> Iterator[type[Exception]]:
    yield base
    for child in type.__subclasses__(base):
        yield from _subclasses(child)
