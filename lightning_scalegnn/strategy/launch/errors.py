"""Carries the exception of a forked or spawned rank to the caller, who can then catch it by its own type."""

import io
import pickle
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException
from torch.nn import Parameter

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
        with suppress(OSError), atomic.writing(folder / f"{rank}.error") as path:
            attributes = {name: _pickled(value) for name, value in vars(error).items()}
            record = _pickled(error), _name(type(error)), id(type(error)), str(error), attributes
            note = f"Rank {rank} raised it:\n{traceback.format_exc()}"
            path.write_bytes(pickle.dumps((record, note)))
        raise


class _LocalPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Tensor) and type(value) not in (Tensor, Parameter):
            raise pickle.PicklingError  # Gathering a sharded tensor would wait for the other ranks.
        return NotImplemented


def _pickled(value: object) -> bytes:
    """Empty for what cannot be pickled."""
    with suppress(Exception):
        _LocalPickler(file := io.BytesIO()).dump(value)
        return file.getvalue()
    return b""


def _rebuilt(pickled: bytes, name: str, address: int, message: str, attributes: dict[str, bytes]) -> Exception | None:
    with suppress(Exception):
        if str(error := pickle.loads(pickled)) == message:
            return error
    # Pickle fails on a local class, or one with arguments of its own. After a fork, a class keeps its address.
    classes = sorted((c for c in _subclasses(Exception) if _name(c) == name), key=lambda c: id(c) != address)
    if not classes:
        return None
    error = classes[0].__new__(classes[0], message)
    for attribute, value in attributes.items():
        with suppress(Exception):
            vars(error)[attribute] = pickle.loads(value)
    return error


def _name(kind: type) -> str:
    return f"{kind.__module__.replace('__mp_main__', '__main__')}.{kind.__qualname__}"


def _subclasses(base: type[Exception]) -> Iterator[type[Exception]]:
    yield base
    for child in type.__subclasses__(base):
        yield from _subclasses(child)
