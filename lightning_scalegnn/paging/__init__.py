"""Tensors that may live in slow memory, and visit fast memory chunk by chunk."""

from lightning_scalegnn.paging import operators  # The import registers them.
from lightning_scalegnn.paging.offloader import Offloader, least_budget
from lightning_scalegnn.paging.paged import Paged, backing, loaded, paged
