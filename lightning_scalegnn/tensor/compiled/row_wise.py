"""The calls that treat each row by itself, and so mean the same for a rank's rows as for the whole tensor."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from lightning_scalegnn.tensor.rules import convert, pointwise
from lightning_scalegnn.tensor.rules.registry import argument, functions, with_in_place
from lightning_scalegnn.tensor.sharded import ShardedTensor, TorchFunction

Args = Sequence[Any]
Kwargs = dict[str, Any]
# From a call's sharded operands and its arguments to the result's row dim, or `None` if it is not row-wise.
RowDim = Callable[[Sequence[ShardedTensor], Args, Kwargs], int | None]

# Their rules need no values, or only make other calls.
LEFT_TO_RULES = frozenset(functions(f"{convert.METADATA} addmm chunk narrow reshape_as select split unbind view_as"))
RESHAPES = frozenset(functions("flatten reshape squeeze unflatten unsqueeze view"))


def takes_all_rows(tensor: ShardedTensor, key: object) -> bool:
    """Whether `tensor[key]` is a view that cuts only the dims after the rows'."""
    if type(key) is not tuple or not key or not all(map(_is_basic, key)):
        return False
    kept = tensor.row_dim + 1
    used = sum(item is not None and item is not Ellipsis for item in key)
    return key[:kept] == (slice(None),) * kept or (key[0] is Ellipsis and used <= tensor.ndim - kept)


def _is_basic(item: object) -> bool:
    bounds = (item.start, item.stop, item.step) if type(item) is slice else (item,)
    return all(type(bound) is int or bound is None or bound is Ellipsis for bound in bounds)


def _elementwise(sharded: Sequence[ShardedTensor], args: Args, kwargs: Kwargs) -> int | None:
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    from_end = sharded[0].ndim - sharded[0].row_dim
    for tensor in tensors:
        if isinstance(tensor, ShardedTensor):
            if tensor.ndim - tensor.row_dim != from_end:
                return None
        elif tensor.ndim >= from_end and tensor.size(-from_end) != 1:
            return None
    return max(tensor.ndim for tensor in tensors) - from_end


def _of_two(sharded: Sequence[ShardedTensor], args: Args, kwargs: Kwargs) -> int | None:
    return _elementwise(sharded, args, kwargs) if len(args) == 2 and isinstance(args[1], Tensor) else None


def _where(sharded: Sequence[ShardedTensor], args: Args, kwargs: Kwargs) -> int | None:
    return _elementwise(sharded, args, kwargs) if len(args) == 3 else None


def _of_first(holds: Callable[[ShardedTensor, Args, Kwargs], bool]) -> RowDim:
    """For a call whose first argument alone has rows. `holds` says whether it stays within them."""

    def row_dim(sharded: Sequence[ShardedTensor], args: Args, kwargs: Kwargs) -> int | None:
        input = sharded[0]
        return input.row_dim if len(sharded) == 1 and args and input is args[0] and holds(input, args, kwargs) else None

    return row_dim


def _has_columns(input: ShardedTensor, args: Args, kwargs: Kwargs) -> bool:
    return input.row_dim < input.ndim - 1


def _meets_matrix(input: ShardedTensor, args: Args, kwargs: Kwargs) -> bool:
    return _has_columns(input, args, kwargs) and len(args) == 2 and getattr(args[1], "ndim", None) in (1, 2)


def _normalises_columns(input: ShardedTensor, args: Args, kwargs: Kwargs) -> bool:
    shape = argument(tuple(args), kwargs, 1, "normalized_shape")
    return isinstance(shape, tuple | list) and len(shape) < input.ndim - input.row_dim


def _has_fixed_statistics(input: ShardedTensor, args: Args, kwargs: Kwargs) -> bool:
    return input.row_dim != 1 and not argument(tuple(args), kwargs, 5, "training")


def _along(position: int, default: int | None, added: int = 0) -> RowDim:
    """For a call along dims after the rows'. `added` is the number of dims that it adds."""

    def row_dim(sharded: Sequence[ShardedTensor], args: Args, kwargs: Kwargs) -> int | None:
        lead = sharded[0]
        operands = [*(args[0] if isinstance(args[0], tuple | list) else ()), *args, *kwargs.values()]
        for tensor in (value for value in operands if isinstance(value, Tensor)):
            if not isinstance(tensor, ShardedTensor) or (tensor.ndim, tensor.row_dim) != (lead.ndim, lead.row_dim):
                return None
        given = argument(tuple(args), kwargs, position, "dim", default)
        dims = given if isinstance(given, tuple | list) else [given]
        is_within = all(type(dim) is int and dim % (lead.ndim + added) > lead.row_dim for dim in dims)
        return lead.row_dim if dims and is_within else None

    return row_dim


def _einsum(sharded: Sequence[ShardedTensor], args: Args, kwargs: Kwargs) -> int | None:
    equation, *operands = args
    inputs, arrow, output = str(equation).replace(" ", "").partition("->")
    terms = inputs.split(",")
    if not arrow or "." in inputs or [len(term) for term in terms] != [getattr(each, "ndim", -1) for each in operands]:
        return None
    pairs = list(zip(terms, operands, strict=True))
    label = next(term[operand.row_dim] for term, operand in pairs if operand is sharded[0])
    for term, operand in pairs:
        places = [place for place, letter in enumerate(term) if letter == label]
        if places != ([operand.row_dim] if isinstance(operand, ShardedTensor) else []):
            return None
    return output.index(label) if label in output else None


_OPERATORS = " ".join(
    f"__{form}{name}__" for name in ("add", "sub", "mul", "truediv", "pow", "and", "or") for form in ("", "r", "i")
)
_COMPARISONS = " ".join(f"{name} __{name}__" for name in ("eq", "ne", "ge", "gt", "le", "lt"))
_BY_NAMES: dict[str, RowDim] = {
    with_in_place(f"{pointwise.ARITHMETIC} {pointwise.ACTIVATIONS} masked_fill"): _elementwise,
    f"{_OPERATORS} {_COMPARISONS} __abs__ __invert__ __neg__ clone isfinite isnan": _elementwise,
    "max min": _of_two,
    "where": _where,
    "bfloat16 bool double float half int long to": _of_first(lambda input, args, kwargs: True),
    "F.linear": _of_first(_has_columns),
    "__matmul__ matmul mm": _of_first(_meets_matrix),
    "layer_norm rms_norm": _of_first(_normalises_columns),
    "F.batch_norm": _of_first(_has_fixed_statistics),
    "prelu": _of_first(lambda input, args, kwargs: input.row_dim != 1),
    "F.group_norm": _of_first(lambda input, args, kwargs: input.row_dim == 0),
    "amax amin cumsum log_softmax logsumexp mean prod softmax std sum var": _along(1, None),
    "torch.norm Tensor.norm linalg.norm linalg.vector_norm": _along(2, None),
    "F.normalize cosine_similarity": _along(2, 1),
    "F.glu": _along(1, -1),
    "cat concat concatenate": _along(1, 0),
    "stack": _along(1, 0, added=1),
    "einsum": _einsum,
}
ROW_DIMS: dict[TorchFunction, RowDim] = {
    func: row_dim for names, row_dim in _BY_NAMES.items() for func in functions(names)
}
