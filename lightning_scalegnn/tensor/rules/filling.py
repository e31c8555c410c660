"""Writing sharded values to a blank, as in `out = torch.zeros(N, F)` and then `out += h` or `out[index] = h`."""

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_scalegnn.tensor import blanks
from lightning_scalegnn.tensor.rules import index, pointwise  # noqa: F401  Their rules are wrapped here.
from lightning_scalegnn.tensor.rules.registry import first_sharded, functions, require, rule
from lightning_scalegnn.tensor.sharded import RULES, Rule, ShardedTensor, TorchFunction, is_in_place

_WRITES = "__setitem__ __iadd__ __isub__ __imul__ add_ sub_ mul_ addcmul_ copy_ masked_fill_"


def _adopted(out: Tensor, operands: object) -> bool:
    lead = first_sharded(*tree_leaves(operands))
    aligned = lead.row_dim + out.ndim - lead.ndim
    for dim in sorted(range(out.ndim), key=lambda dim: dim != aligned):
        rows = blanks.rows_for(out, dim, lead)
        if rows is None or rows.length == 1:
            continue
        if not blanks.may_adopt(out, rows) or (value := blanks.value_of(out, rows.group)) is None:
            return False
        blanks.adopt(out, blanks.filled(out, value, rows, dim))
        return True
    return False


def _adopting(write: Rule) -> Rule:
    def adopting(func: TorchFunction, out: Any, *args: object, **kwargs: object) -> object:
        if type(out) is Tensor and _adopted(out, (args, kwargs)):
            return func(out, *args, **kwargs)
        return write(func, out, *args, **kwargs)

    return adopting


RULES.update({func: _adopting(RULES[func]) for func in set(functions(_WRITES))})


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
