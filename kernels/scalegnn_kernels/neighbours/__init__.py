"""Choosing some of each row's entries.

Every entry gets an integer *priority*, and a row keeps those with the lowest. So all forms choose alike, bit for bit.
The longest rows are left to `hubs`. The host calls `choose`, and a device `choose_for`, which never waits for a size.
"""

from scalegnn_kernels.neighbours.frontier import Drawn, Frontier, Room, RowLengths
from scalegnn_kernels.neighbours.function import choose, choose_for, choose_with_replacement, starts_for
from scalegnn_kernels.neighbours.reference import Choice, Chosen

__all__ = [
    "Choice",
    "Chosen",
    "Drawn",
    "Frontier",
    "Room",
    "RowLengths",
    "choose",
    "choose_for",
    "choose_with_replacement",
    "starts_for",
]
