"""Times are integers. This tells what they count, and whether two sets of them can be in one unit."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

DATES = "microseconds since 1970"
NUMBERS = "whole numbers"

NAIVE = pa.timestamp("us")
ZONED = pa.timestamp("us", "UTC")

_TIME_NAME = re.compile(r"(edge_)?(time|times|timestamp|datetime|t|ts|date|day|year)")
_FACTOR = 50  # Units differ by more than this, as seconds and minutes do.
_LARGE = 10**6  # Smaller times are counters, which may well lie far apart.
_REACH, _SLACK = 3, 16  # A seed may be later than all events, but not so many times the last one's time, plus these.
_PROBED = 1 << 14


class Span(NamedTuple):
    """The sizes of some times. `first` is the earliest above 0, since 0 and -1 often stand for an unknown time."""

    first: int
    last: int

    @classmethod
    def of(cls, times: Tensor) -> "Span | None":
        """Of an even sample of a flat tensor. `None` if it has only such stand-ins."""
        probed = times[:: 1 + len(times) // _PROBED].long()
        probed = probed[(probed > 0) & (probed < 2**62)]
        return cls(int(probed.min()), int(probed.max())) if len(probed) and probed.max() > 1 else None

    def __str__(self) -> str:
        return f"{self.first:,}" if self.first == self.last else f"{self.first:,} to {self.last:,}"

    def joined(self, other: "Span") -> "Span":
        return Span(min(self.first, other.first), max(self.last, other.last))

    def dwarfs(self, other: "Span") -> bool:
        """Whether all these times are so much larger than the others that they must be in a finer unit."""
        return self.first >= _LARGE and self.first > _FACTOR * other.last

    def is_far_beyond(self, other: "Span") -> bool:
        """A finer test, for a seed and the events that it is to tell apart. It finds hours among days, too."""
        return self.first > _REACH * other.last + _SLACK

    def is_apart_from(self, other: "Span") -> bool:
        return self.dwarfs(other) or other.dwarfs(self)


def time_name(names: Iterable[str]) -> str | None:
    """Which of the edges' attributes holds their times, where no `time_attr` says so."""
    found = [name for name in names if _TIME_NAME.fullmatch(name)]
    return min(found, key=lambda name: "time" not in name, default=None)  # A year may stand beside the exact time.


def date_type(text: str) -> pa.DataType:
    """The type of a column of ISO dates that starts with this one."""
    return ZONED if re.search(r":.*[-+zc]", text, re.IGNORECASE) else NAIVE


def parsed_dates(cells: pa.Array, dtype: pa.DataType) -> pa.Array:
    """ISO text as timestamps. Other text raises `ArrowInvalid`."""
    cells = pc.replace_substring_regex(cells, r"^(\d{4})[/.](\d\d)[/.](\d\d)", r"\1-\2-\3")
    return pc.replace_substring(cells, " UTC", "Z").cast(dtype)
