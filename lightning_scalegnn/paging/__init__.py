"""Tensors that may live in slow memory, and visit fast memory chunk by chunk."""

from lightning_scalegnn.paging import operators as operators  # The import registers them.
from lightning_scalegnn.paging.offloader import Offloader, least_budget, streaming
from lightning_scalegnn.paging.paged import Paged, backing, loaded, paged
from lightning_scalegnn.paging.row_wise import map_rows

__all__ = ["Offloader", "Paged", "backing", "least_budget", "loaded", "map_rows", "paged", "streaming"]
