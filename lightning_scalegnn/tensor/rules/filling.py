"""Writing sharded values to a blank, as in `out = torch.zeros(N, F)` and then `out += h` or `out[index] = h`."""

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_scalegnn.tensor import blanks
from lightning_scalegnn.tensor.rules import index, pointwise, scatter  # noqa: F401  Their rules are wrapped here.
from lightning_scalegnn.tensor.rules.registry import argument, first_sharded, functions, require, rule, wrap_dim
from lightning_scalegnn.tensor.sharded import RULES, Rule, ShardedTensor, TorchFunction, is_in_place

_WRITES = "__setitem__ __iadd__ __isub__ __imul__ __itruediv__ add_ sub_ mul_ div_ addcmul_ copy_ masked_fill_"
_SCATTERS = "scatter_ scatter_add_ scatter_reduce_"


def _adopted(out: Tensor, operands: object) -> bool:
    lead = first_sharded(*tree_leaves(operands))
    aligned = lead.row_dim + out.ndim - lead.ndim
    for dim in sorted(range(out.ndim), key=lambda dim: dim != aligned):
        rows = blanks.rows_for(out, dim, lead)
        if rows is None or rows.length == 1:
            continue
        return blanks.adopt_as_it_is(out, rows, dim)
    return False


def _adopting(write: Rule) -> Rule:
    def adopting(func: TorchFunction, out: Any, *args: object, **kwargs: object) -> object:
        if type(out) is Tensor and _adopted(out, (args, kwargs)):
            return func(out, *args, **kwargs)
        return write(func, out, *args, **kwargs)

    return adopting


def _adopting_within_rows(write: Rule) -> Rule:
    """For a one-hot code: `torch.zeros(N, C).scatter_(1, labels, 1)`."""

    def adopting(func: TorchFunction, out: Any, *args: Any, **kwargs: Any) -> object:
        dim = argument(args, kwargs, 0, "dim")
        lead = first_sharded(out, *args, *kwargs.values())
        if type(out) is Tensor and lead.ndim == out.ndim and wrap_dim(dim, out.ndim) != lead.row_dim:
            rows = blanks.rows_for(out, lead.row_dim, lead)
            if rows is not None and rows.length == lead.rows.length and blanks.adopt_as_it_is(out, rows, lead.row_dim):
                return func(out, *args, **kwargs)
        return write(func, out, *args, **kwargs)

    return adopting


RULES.update({func: _adopting(RULES[func]) for func in set(functions(_WRITES))})
RULES.update({func: _adopting_within_rows(RULES[func]) for func in set(functions(_SCATTERS))})


@rule("index_put index_put_")
def index_put(func: Any, input: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Tensor:
    require(values.dtype == input.dtype and all(isinstance(each, Tensor) for each in indices))
    if not accumulate:
        out = input if is_in_place(func) else input.clone()
        out[tuple(indices)] = values
        return out
    require(len(indices) == 1 and indices[0].ndim == 1 and indices[0].dtype.is_signed and values.ndim <= input.ndim)
    require(not isinstance(input, ShardedTensor) or input.row_dim == 0)
    [positions] = indices
    positions = positions.to(input.device)
    positions = positions.where(positions >= 0, positions + len(input))
    add = input.index_add_ if is_in_place(func) else input.index_add
    return add(0, positions, values.expand(len(positions), *input.shape[1:]))
