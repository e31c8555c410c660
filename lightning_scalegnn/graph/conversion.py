"""What `scalegnn convert` did to one type of a graph, as far as its arrays do not tell."""

from typing import Literal, NamedTuple


class Conversion(NamedTuple):
    """A store records it from version 4 on.

    Attributes:
        split: `"random"` after `--random-split`, and `"picked"` after `--split`.
        time_unit: What the times from `--time-column` count: `times.DATES`, or a phrase that starts with
            `times.NUMBERS`.
    """

    split: Literal["random", "picked"] | None = None
    time_unit: str | None = None
