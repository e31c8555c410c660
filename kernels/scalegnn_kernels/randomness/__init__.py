"""Random numbers that depend only on a seed, a row's key and the column, so on no device, order or sharding."""

from scalegnn_kernels.randomness.function import check_dropout, drop, dropout, uniform
from scalegnn_kernels.randomness.reference import SPARE_BITS, keep_rule, levels_in_torch

__all__ = ["SPARE_BITS", "check_dropout", "drop", "dropout", "keep_rule", "levels_in_torch", "uniform"]
