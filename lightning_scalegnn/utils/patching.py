"""Changes one of the Trainer's objects for the length of a run."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    earlier = vars(owner).copy()
    vars(owner)[name] = value
    try:
        yield
    finally:
        if name in earlier:
            vars(owner)[name] = earlier[name]
        else:
            del vars(owner)[name]
