"""Tells which dims run over a batch's nodes or edges, by their lengths, and which calls add up along such a dim."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_scalegnn.layers.watching import powers
from lightning_scalegnn.layers.watching.calls import Call, flattened
from lightning_scalegnn.layers.watching.findings import Findings
from lightning_scalegnn.layers.watching.powers import Operand

_SHORTEST = 8  # A shorter dim is more likely one of heads, layers or ends.
_SUMS = ("sum", "nansum", "cumsum", "count_nonzero")
_NORMS = ("norm", "linalg_norm", "linalg_vector_norm")
_SELECTIONS = ("getitem", "index", "index_select", "masked_select", "slice", "narrow", "cat", "concat")
PRODUCTS = ("matmul", "rmatmul", "mm", "bmm", "mv", "dot", "addmm", "baddbmm", "spmm", "sparse_mm")


class Axes:
    """A length may be a width of the model as well. It then counts only in a tensor's first dim, or in a product."""

    def __init__(self, module: nn.Module, findings: Findings) -> None:
        self._findings = findings
        self._node_counts: set[int] = set()
        self._edge_counts: set[int] = set()
        self._lengths: set[int] = set()  # these two, and those of selected rows
        weights = [each for each in module.parameters() if not nn.parameter.is_lazy(each)]
        self._widths = {length for each in weights for length in each.shape}

    def add_nodes(self, counts: Sequence[int]) -> None:
        self._node_counts |= {count for count in counts if count >= min(_SHORTEST, max(counts)) and count > 1}
        self._lengths |= self._node_counts

    def add_edges(self, edges: Tensor) -> None:
        if edges.layout == torch.strided and edges.ndim and max(edges.shape) >= _SHORTEST:
            self._edge_counts.add(max(edges.shape))
            self._lengths.add(max(edges.shape))

    def follow(self, call: Call) -> None:
        """Some of the rows, such as the seeds or those under a mask, are more in a larger batch too."""
        if call.name not in _SELECTIONS or not call.results or not call.results[0].ndim:
            return
        source, result = call.tensors[0], call.results[0]
        length = result.size(0)
        is_of_rows = source.ndim == result.ndim and self._is_axis(source, 0)
        if is_of_rows and length >= _SHORTEST and not self._may_be_width(length):
            self._lengths.add(length)

    def is_length(self, number: float) -> bool:
        """Whether it is a count of rows, or one less, as in a variance."""
        return math.isfinite(number) and any(math.isclose(number + less, n) for n in self._lengths for less in (0, 1))

    def has_rows(self, tensor: Tensor) -> bool:
        return any(self._is_axis(tensor, dim) for dim in range(tensor.ndim))

    def is_node_by_node(self, tensor: Tensor) -> bool:
        return tensor.ndim > 1 and set(tensor.shape[-2:]) <= self._node_counts and self._is_axis(tensor, -1)

    def gain(self, call: Call) -> float:
        """By how much the call raises the power of the batch's size."""
        if not call.tensors:
            return 0.0
        name, first = call.name, call.tensors[0]
        if name in _SUMS:
            return self._count(first, _argument(call, 1, "dim", "axis"))
        if name in _NORMS:
            return self._count(first, _argument(call, 2, "dim")) / _order(_argument(call, 1, "p", "ord"))
        if name == "normalize":
            return -self._count(first, call.options.get("dim", 1)) / _order(call.options.get("p"))
        if name in ("softmax", "softmin"):
            dim = _argument(call, 1, "dim")
            return -float(isinstance(dim, int) and first.ndim > 0 and first.size(dim) in self._lengths)
        if name in PRODUCTS:
            factors = call.tensors[-2:][:: -1 if name == "rmatmul" else 1]
            return float(factors[0].size(-1) in self._lengths and not any(map(self._findings.is_weights, factors)))
        if name == "einsum" and isinstance(call.values[0], str):
            return self._of_einsum(call.values[0], call.tensors)
        if name == "tensordot":
            return max(sum(map(self._count, call.tensors[:2])) - self._count(call.results[0]), 0) / 2
        if name == "bincount":
            return self._count(first)
        if powers.is_summing_scatter(name, [Operand(value) for value in call.values], call.options):
            merges_edges = first.ndim > 0 and len(first) in self._edge_counts - self._node_counts  # as `coalesce` does
            return float(not merges_edges and any(map(self.has_rows, call.tensors[1:])))
        return 0.0

    def _of_einsum(self, equation: str, factors: Sequence[Tensor]) -> float:
        terms, arrow, kept = equation.replace(" ", "").partition("->")
        summed: set[str] = set()
        of_weights: set[str] = set()
        for term, factor in zip(terms.split(","), factors, strict=False):
            front, _, back = term.partition("...")
            dims = {letter: dim for dim, letter in enumerate(front)}
            dims |= {letter: dim for dim, letter in enumerate(back, factor.ndim - len(back))}
            if self._findings.is_weights(factor):
                of_weights |= dims.keys()
            for letter, dim in dims.items():
                is_summed = letter not in kept if arrow else terms.count(letter) > 1
                if is_summed and self._is_axis(factor, dim):
                    summed.add(letter)
        return len(summed - of_weights)

    def _count(self, tensor: Tensor, dims: object = None) -> int:
        """How many of these dims, or of all, run over rows."""
        named = [dim for dim in flattened([dims]) if isinstance(dim, int)]
        return sum(self._is_axis(tensor, dim) for dim in named or range(tensor.ndim))

    def _is_axis(self, tensor: Tensor, dim: int) -> bool:
        if not tensor.ndim or tensor.size(dim) not in self._lengths or self._findings.is_weights(tensor):
            return False
        return tensor.shape[:dim].numel() == 1 or not self._may_be_width(tensor.size(dim))

    def _may_be_width(self, length: int) -> bool:
        """A layer's width may be cut into heads."""
        return any(width and width % length == 0 for width in self._widths)


def _argument(call: Call, position: int, *names: str) -> object:
    if len(call.args) > position:
        return call.args[position]
    return next((call.options[name] for name in names if name in call.options), None)


def _order(given: object) -> float:
    """Of a norm."""
    return given if isinstance(given, int | float) and given > 0 else 2
