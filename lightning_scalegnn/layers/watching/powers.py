"""How each of torch's functions carries a dependence on the degree, or on the batch's size.

A tensor has the *power* p if its values scale with the p-th power of the number of neighbours. A sum over edges adds
1, and a product adds its factors' powers. So a mean, a softmax and GCN's normalisation all end at 0.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Operand(NamedTuple):
    """One of a call's arguments.

    Attributes:
        power: `None` for a number or a tensor of zeros, which suits any power in a sum.
        is_edges: Whether it lists the ends of the batch's edges, or is their sparse matrix.
    """

    value: object
    power: float | None = None
    is_edges: bool = False


class Unresolved(Exception):
    """A value that depends on the degree is used in a way that no later division can undo."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


BLANKS = _names("zeros zeros_like new_zeros empty empty_like new_empty")
READS = _names("item local_scalar_dense tolist numpy float int array backward")  # They take a value out of sight.
# Their result does not depend on the scale of their arguments.
_SCALELESS = _names(
    "ones_like new_ones full_like new_full rand_like randn_like new_tensor isinf isnan isfinite isposinf bool sign "
    "nonzero logical_not multinomial indices crow_indices col_indices ccol_indices row_indices"
)
_COMPARISONS = _names("eq ne gt ge lt le")
# Their other tensors only lend a shape or a dtype.
_LIKE_FIRST = _names("to to_copy type_as view_as expand_as reshape_as")
_LOSSES = _names("binary_cross_entropy binary_cross_entropy_with_logits mse_loss")
_OF_MASKS = _names("float double half bfloat16 to to_copy type type_as mul rmul imul multiply")
_SCALED_LIKE_FIRST = _names(
    "get getitem view reshape flatten unflatten squeeze unsqueeze expand broadcast_to repeat t "
    "transpose permute movedim contiguous clone detach cpu cuda type float double half bfloat16 long int index_select "
    "gather take masked_select narrow select split chunk unbind flip clamp clip clamp_min masked_fill nan_to_num abs "
    "neg relu leaky_relu dropout requires_grad values coalesce to_sparse to_sparse_coo to_sparse_csr to_sparse_csc "
    "diag diag_embed as_tensor mean amax amin diff slice index alias unsafe_view lift_fresh split_with_sizes "
    "native_dropout"
)
_ADDITIONS = _names("add radd iadd sub rsub isub where maximum minimum max min copy masked_scatter")
_JOINS = _names("cat concat concatenate stack hstack vstack")
_PRODUCTS = _names("mul rmul imul multiply outer einsum")
_MATRIX_PRODUCTS = _names("matmul rmatmul mm bmm mv spmm sparse_mm linear")
_ADDED_PRODUCTS = _names("addcmul addmm sparse_addmm baddbmm")
_QUOTIENTS = _names("div idiv truediv itruediv true_divide divide")
_EXPONENTS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0, "square": 2.0}
_SCATTERS = _names("scatter scatter_add scatter_reduce index_add index_reduce index_copy index_put setitem")
_SPARSE = _names("sparse_coo_tensor sparse_csr_tensor sparse_csc_tensor sparse_compressed_tensor")
_ARITHMETIC = _ADDITIONS | _JOINS | _PRODUCTS | _MATRIX_PRODUCTS | _ADDED_PRODUCTS | _QUOTIENTS
_INDEXED_BY_FIRST = _names("embedding embedding_bag bincount")
_SUMMING_MODES = ("sum", "add", "prod", "multiply")


def power_of(name: str, operands: Sequence[Operand], options: Mapping[str, object]) -> float:
    """The power of a call's result.

    Args:
        name: The function's, without underscores at its ends.
        operands: All arguments, with the items of lists one by one.
        options: Those that were given by name.
    """
    first, others = operands[0], operands[1:]
    if name in _SCALELESS:
        return 0.0
    if name in _COMPARISONS:  # Whether a node has any neighbour is as true of a sample as of the graph.
        limits = [each.value for each in others if isinstance(each.value, int | float)]
        return _flat(operands) if any(1 < limit < math.inf for limit in limits) else 0.0
    if name in _OF_MASKS and any(map(_is_mask_of_edges, operands)):  # As numbers, its rows add up to the degree.
        return 1 + sum(map(_own, operands))
    if name in _LOSSES and _is_square(others[0].value):  # A dense adjacency is the target, and nothing is summed.
        return _flat([first])
    if name == "normalize" and options.get("p") == 1:
        return 0.0
    if name in _LIKE_FIRST:
        return _own(first)
    if name == "repeat_interleave":  # Degrees may say how often to repeat each node.
        return _own(first) if _is_floating(first) else 0.0
    if name in ("clamp", "clip") and _upper_limit(operands, options) is not None:
        return _flat(operands)
    if name in _SCALED_LIKE_FIRST:
        return _own(first) + _flat(others)
    if name in _ADDITIONS:
        return _largest(others if name == "copy" else operands)
    if name in _JOINS:
        return _of_join(operands)
    if name in _PRODUCTS or name in _SPARSE:
        return sum(map(_own, operands))
    if name in _MATRIX_PRODUCTS:
        return _product(operands[:2], _mode(operands, "sum"))
    if name in _ADDED_PRODUCTS:
        return _largest([first, Operand(None, _product(others[:2], "sum"))])
    if name in _QUOTIENTS:
        return _own(first) - _own(others[0])
    if name in ("rdiv", "rtruediv"):
        return _own(others[0]) - _own(first)
    if name in _EXPONENTS:
        return _own(first) * _EXPONENTS[name]
    if name in ("pow", "ipow") and isinstance(others[0].value, int | float):
        return _own(first) * others[0].value
    return _of_reduction(name, operands, options)


def as_numbers(name: str, operands: Sequence[Operand]) -> Sequence[Operand]:
    """Those of a call's arguments whose values go into its result, as opposed to indices and masks."""
    if name in _SCALELESS or name in _SPARSE or name in _INDEXED_BY_FIRST:
        return []
    if name == "where":
        return [each for each in operands if not (isinstance(each.value, Tensor) and each.value.dtype == torch.bool)]
    return operands if name in _ARITHMETIC else operands[:1]


def is_summing_scatter(name: str, operands: Sequence[Operand], options: Mapping[str, object]) -> bool:
    if name == "index_put":
        return options.get("accumulate", operands[-1].value) is True
    return name in _SCATTERS and (name.endswith("_add") or _mode(operands, "") in _SUMMING_MODES)


def tells_edges(name: str, operands: Sequence[Operand], result: Tensor) -> bool:
    """Whether `result` is a mask of a dense adjacency's edges, such as `adj > 0`."""
    return name in ("bool", "gt", "ne") and _own(operands[0]) > 0 and _is_square(result)


def _is_square(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim > 1 and value.size(-1) == value.size(-2)


def _upper_limit(operands: Sequence[Operand], options: Mapping[str, object]) -> object:
    """Of `clamp`."""
    is_positional = len(operands) - len(options.keys() - {"out"}) > 2
    return operands[2].value if is_positional else options.get("max")


def _of_join(operands: Sequence[Operand]) -> float:
    found = {each.power for each in operands if each.power is not None}
    if len(found) <= 1:
        return _largest(operands)
    are_flat = all(each.value.ndim == 1 for each in operands if isinstance(each.value, Tensor))
    if are_flat and len(found) == 2 and 0 in found:  # the weights of the edges, and those of the loops
        return sum(found)
    return _flat(operands)


def _of_reduction(name: str, operands: Sequence[Operand], options: Mapping[str, object]) -> float:
    first, others = operands[0], operands[1:]
    if name in _SCATTERS:
        return _of_scatter(name, operands, options)
    if name in (
        "sum",
        "sparse_sum",
        "to_dense",
    ):  # A dense adjacency's row adds up to the degree, so it counts as that.
        return _own(first) + _is_adjacency(first)
    if name == "sparse_softmax":
        return _flat(operands) - _is_adjacency(first)
    if name == "bincount":
        return _largest(others) + first.is_edges
    if name in ("segment_reduce", "embedding_bag"):
        is_over_edges = any(each.is_edges for each in operands)
        return sum(map(_own, operands)) + (is_over_edges and _mode(operands, "mean") in _SUMMING_MODES)
    return _flat(operands)


def _of_scatter(name: str, operands: Sequence[Operand], options: Mapping[str, object]) -> float:
    target, others = operands[0], operands[1:]
    indices = sum(each.is_edges for each in others)
    sums = is_summing_scatter(name, operands, options)
    if name in ("index_put", "setitem"):
        is_matrix = indices > 1 and isinstance(target.value, Tensor) and target.value.is_floating_point()
        is_masking = isinstance(others[-1].value, int | float) and not 0 < others[-1].value < math.inf
        if name == "setitem" and is_masking:  # as in `scores[users, items] = -inf`
            return _own(target)
        sums |= is_matrix
    values = [each for each in others if each.power is not None and (each.power or _is_floating(each))]
    written = _largest(values) + (sums and indices > 0)
    if name == "setitem" and not values and not sums:  # a number, as in `weights[weights == inf] = 0`
        return _own(target)
    return _largest([target, Operand(None, written)])


def _product(factors: Sequence[Operand], mode: str) -> float:
    return sum(map(_own, factors)) + (any(each.is_edges for each in factors) and mode in _SUMMING_MODES)


def _mode(operands: Sequence[Operand], default: str) -> str:
    return next((each.value for each in operands if isinstance(each.value, str)), default)


def _own(operand: Operand) -> float:
    return operand.power or 0.0


def _largest(operands: Sequence[Operand]) -> float:
    """Masks and indices add nothing to a result."""
    return max((each.power for each in operands if each.power is not None and not _is_mask(each)), default=0.0)


def _flat(operands: Sequence[Operand]) -> float:
    if any(each.power for each in operands):
        raise Unresolved
    return 0.0


def _is_mask(operand: Operand) -> bool:
    return isinstance(operand.value, Tensor) and not operand.power and not _is_floating(operand)


def _is_mask_of_edges(operand: Operand) -> bool:
    return operand.is_edges and isinstance(operand.value, Tensor) and operand.value.dtype == torch.bool


def _is_floating(operand: Operand) -> bool:
    return isinstance(operand.value, Tensor) and operand.value.is_floating_point()


def _is_adjacency(operand: Operand) -> bool:
    return operand.is_edges and _is_floating(operand)
