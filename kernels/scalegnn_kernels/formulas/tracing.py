"""Finds out what torch calls compute, by running them on one row whose elements hold the numbers of expressions.

A view or a `cat` moves those numbers as it would move values, so only arithmetic needs rules.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from scalegnn_kernels.formulas.formula import Formula, Operator
from scalegnn_kernels.formulas.packing import Scalars, Untraceable

_MOVES = {"_unsafe_view", "cat", "clone", "stack"}
POWERS = (2, 3, 4, 5, 6, 7, 8)


def trace(
    function: Callable[..., Tensor], shapes: Sequence[Sequence[int] | None], zeros: Collection[int] = ()
) -> Formula | None:
    """The formula of a function that treats each row by itself; `None` if it does more than arithmetic.

    Args:
        shapes: Of its operands, with a single row. An absent operand is passed as `None`.
        zeros: The operands that hold only zeros.
    """
    scalars = Scalars()
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.no_grad():
        try:
            operands = [
                None if shape is None else _holding(scalars.operand(number, math.prod(shape), number in zeros), shape)
                for number, shape in enumerate(shapes)
            ]
            with _Arithmetic(scalars):
                result = function(*operands)
            return scalars.packed(_held(result))
        except Untraceable:
            return None


def _holding(numbers: Sequence[int], shape: Sequence[int]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.float64).view(*shape, 1).squeeze(-1)


def _held(tensor: Tensor) -> list[int]:
    return tensor.flatten().long().tolist()


class _Arithmetic(TorchDispatchMode):
    """Each public method is the rule for the operator of its name."""

    def __init__(self, scalars: Scalars) -> None:
        super().__init__()
        self._scalars = scalars

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name in _MOVES or (func.is_view and name != "detach"):
            return func(*args, **kwargs or {})
        rule = vars(_Arithmetic).get(name.removesuffix("_"))
        if rule is None or name.startswith("_") or (kwargs or {}).keys() - {"alpha"}:
            raise Untraceable
        result = rule(self, *args, **kwargs or {})
        return args[0].copy_(result) if name.endswith("_") else result

    def add(self, first: Any, second: Any, alpha: float = 1) -> Tensor:
        return self._combined("add", first, second if alpha == 1 else self.mul(second, alpha))

    def sub(self, first: Any, second: Any, alpha: float = 1) -> Tensor:
        return self.add(first, second, -alpha)

    def rsub(self, first: Any, second: Any, alpha: float = 1) -> Tensor:
        return self.add(second, first, -alpha)

    def mul(self, first: Any, second: Any) -> Tensor:
        return self._combined("mul", first, second)

    def div(self, first: Any, second: Any) -> Tensor:
        return self._combined("div", first, second)

    def neg(self, tensor: Tensor) -> Tensor:
        return self.mul(tensor, -1)

    def reciprocal(self, tensor: Tensor) -> Tensor:
        return self.div(1, tensor)

    def exp(self, tensor: Tensor) -> Tensor:
        return self._combined("exp", tensor)

    def sigmoid(self, tensor: Tensor) -> Tensor:
        return self._combined("sigmoid", tensor)

    def silu(self, tensor: Tensor) -> Tensor:
        return self.mul(tensor, self.sigmoid(tensor))

    def pow(self, base: Any, exponent: Any) -> Tensor:
        if isinstance(exponent, Tensor) or exponent not in POWERS:
            raise Untraceable
        return self.mul(base, base if exponent == 2 else self.pow(base, exponent - 1))

    def sum(self, tensor: Tensor, dims: Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
        summed = sorted(dim % tensor.ndim for dim in dims or range(tensor.ndim))
        kept = [dim for dim in range(tensor.ndim) if dim not in summed]
        shape = [tensor.size(dim) for dim in kept]
        terms = tensor.permute(kept + summed).reshape(math.prod(shape), -1).long().tolist()
        if keepdim:
            shape = [1 if dim in summed else size for dim, size in enumerate(tensor.shape)]
        return _holding(self._scalars.sums(terms), shape)

    def mean(self, tensor: Tensor, dims: Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
        total = self.sum(tensor, dims, keepdim)
        return self.div(total, tensor.numel() // total.numel())

    def mm(self, left: Tensor, right: Tensor) -> Tensor:
        return self.sum(self.mul(left.unsqueeze(-1), right.unsqueeze(-3)), [-2])

    def mv(self, left: Tensor, right: Tensor) -> Tensor:
        return self.sum(self.mul(left, right), [-1])

    bmm = mm
    dot = mv

    def _combined(self, operator: Operator, *operands: Tensor | float) -> Tensor:
        tensors = [each if isinstance(each, Tensor) else self._constant(each) for each in operands]
        tensors = torch.broadcast_tensors(*tensors)
        self._scalars.require_room(tensors[0].numel())
        elements = zip(*map(_held, tensors), strict=True)
        return _holding([self._scalars.combine(operator, *inputs) for inputs in elements], tensors[0].shape)

    def _constant(self, value: float) -> Tensor:
        return _holding([self._scalars.constant(value)], ())
