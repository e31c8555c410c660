"""Proves, or disproves, that a module gives the same numbers on a grid as on plain PyG."""

from lightning_scalegnn.checking.report import CheckReport
from lightning_scalegnn.checking.runs import check
