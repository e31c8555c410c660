"""The differences between two runs, and the verdict."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

Axes = tuple[int, int, int]
Values = dict[str, dict[str, Tensor]]  # by quantity, then by name
QUANTITIES = ("losses", "gradients", "weights", "metrics", "predictions")

# A gradient that is zero in theory, such as that of a bias before a batch norm, is all rounding noise. So none
# counts as smaller than this share of the largest.
_GRADIENT_FLOOR = 1e-2
_FLOOR = 1e-4


@dataclass(frozen=True)
class Difference:
    """The value of one quantity that differs most."""

    relative: float  # the norm of the difference over the norm of the value
    absolute: float  # the largest difference in any element
    where: str


@dataclass(frozen=True)
class GatherSite:
    """A line that made every rank hold a whole tensor."""

    filename: str
    lineno: int
    operation: str
    shape: tuple[int, ...]


@dataclass(repr=False)
class CheckReport:
    """True if the check passed.

    Attributes:
        differences: For each pair of runs, by quantity.
        fixed_indices: The lines, as `file:number`, where a fixed index selects rows that each batch numbers anew.
            Plain PyG is as wrong there, so no difference shows it.
        error: Why a run did not finish.
        traceback: That of the rank that raised.
    """

    grid: Axes
    tolerance: float
    differences: dict[str, dict[str, Difference]] = field(default_factory=dict)
    gathers: list[GatherSite] = field(default_factory=list)
    error: str | None = None
    traceback: str = ""
    fixed_indices: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        largest = [difference.relative for pair in self.differences.values() for difference in pair.values()]
        return self.error is None and bool(largest) and max(largest) <= self.tolerance

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"CheckReport(grid={self.grid}, passed={self.passed}, gathers={len(self.gathers)})"

    def __str__(self) -> str:
        lines = []
        for pair, differences in self.differences.items():
            lines += [f"{pair}:", f"  {'':12}{'relative':>9}{'absolute':>10}  largest in"]
            for quantity, found in differences.items():
                verdict = "" if found.relative <= self.tolerance else "  <-- differs"
                where = found.where if found.absolute else "-"
                lines.append(f"  {quantity:12}{found.relative:9.1e}{found.absolute:10.1e}  {where}{verdict}")
        if self.gathers:
            lines.append("These lines gather a whole tensor, which is exact but costs time and memory:")
            lines += [f"  {g.filename}:{g.lineno}: `{g.operation}` on shape {list(g.shape)}" for g in self.gathers]
        elif self.error is None:
            lines.append("No line gathers a whole tensor.")
        if self.error is not None:
            return "\n".join([*lines, f"FAILED. {self.error}"])
        verdict = "PASSED. Every" if self.passed else "FAILED. Not every"
        return "\n".join([*lines, f"{verdict} relative difference is within {self.tolerance:g}."])


def largest_differences(ranks: list[Values], expected: Values) -> dict[str, Difference]:
    """For each quantity, the worst value on any rank."""
    largest = {}
    for quantity in QUANTITIES:
        wanted = expected.get(quantity, {})
        floor = _FLOOR
        if quantity == "gradients":
            floor = _GRADIENT_FLOOR * max(map(_norm, wanted.values()), default=0) or _FLOOR
        found = [
            _difference(name, values[quantity].get(name), wanted.get(name), floor)
            for values in ranks
            if quantity in values
            for name in wanted | values[quantity]
        ]
        if found:
            largest[quantity] = max(found, key=lambda difference: difference.relative)
    return largest


def _difference(name: str, got: Tensor | None, expected: Tensor | None, floor: float) -> Difference:
    if got is None or expected is None:
        return Difference(math.inf, math.inf, f"{name} (in one run only)")
    if got.shape != expected.shape:
        return Difference(math.inf, math.inf, f"{name} (shapes {list(got.shape)} and {list(expected.shape)})")
    got, expected = got.to_dense().double(), expected.to_dense().double()
    agree = (got == expected) | (got.isnan() & expected.isnan())
    gaps = torch.where(agree, 0, got - expected).abs().nan_to_num(math.inf, math.inf)
    return Difference(float(gaps.norm()) / max(_norm(expected), floor), float(gaps.max()) if gaps.numel() else 0, name)


def _norm(values: Tensor) -> float:
    return float(values.to_dense().double().nan_to_num(0, 0, 0).norm())
