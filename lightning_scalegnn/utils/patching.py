"""Changes an attribute of another package's object for a while."""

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
