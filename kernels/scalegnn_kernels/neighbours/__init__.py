"""Choosing some of each row's entries.

Every entry gets an integer *priority*, and a row keeps those with the lowest. So all forms choose alike, bit for bit.
The longest rows are left to `hubs`.
"""

from scalegnn_kernels.neighbours.function import choose, room_for
from scalegnn_kernels.neighbours.reference import Choice, Chosen

__all__ = ["Choice", "Chosen", "choose", "room_for"]
