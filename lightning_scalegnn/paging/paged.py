"""A tensor that claims to be on the device, wherever its values are."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload

from lightning_scalegnn.paging.offloader import Offloader
from scalegnn_kernels.autograd import RawFunction

T = TypeVar("T")
# From the name of one of torch's operators, or `None` for all others, to `rule(offloader, operator, *args, **kwargs)`.
OPERATORS: dict[str | None, Callable[..., object]] = {}


class Paged(Tensor):
    """It answers below autograd, so gradients and their sums are cut into chunks too.

    Whatever is computed from one is `Paged` as well, so that a large result of small operands is also seen.
    """

    backing: Tensor
    offloader: Offloader
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, backing: Tensor, offloader: Offloader) -> "Paged":
        geometry = backing.shape, backing.stride(), backing.storage_offset()
        self = Tensor._make_wrapper_subclass(cls, *geometry, dtype=backing.dtype, device=offloader.device)
        self.backing, self.offloader = backing, offloader
        return self

    @classmethod
    def __torch_dispatch__(cls, func: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> object:  # type: ignore[override]
        kwargs = kwargs or {}
        offloader = _offloader_among([*args, *kwargs.values()])
        return OPERATORS.get(func.overloadpacket.__name__, OPERATORS[None])(offloader, func, *args, **kwargs)

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.backing.untyped_storage()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self.backing.numpy(force=True)

    def tolist(self) -> Any:
        return self.backing.tolist()

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Paged(shape={list(self.shape)}, dtype={self.dtype})"


def _offloader_among(values: Sequence[object]) -> Offloader | None:
    """Of the first paged tensor among these, or in a list among them."""
    for value in values:
        if isinstance(value, Paged):
            return value.offloader
        if isinstance(value, list | tuple) and (offloader := _offloader_among(value)):
            return offloader
    return None


def backing(tensor: T) -> T:
    """The plain tensor that holds the values, without gradient. Anything else is returned as it is."""
    if isinstance(tensor, Paged):
        return cast(T, tensor.backing)
    return cast(T, tensor.detach()) if isinstance(tensor, Tensor) and tensor.requires_grad else tensor


def paged(tensor: Tensor, offloader: Offloader | None, made_from: Sequence[Tensor] = ()) -> Tensor:
    """A plain tensor, handed to the offloader. It moves to slow memory if there is no room for it. Differentiable.

    Args:
        made_from: Paged tensors whose `loaded` form its backward reads. That does not see writes to them.
    """
    if offloader is None or isinstance(tensor, Paged):
        return tensor
    if tensor.is_conj() or tensor.is_neg():  # Nothing below a paged tensor reads those flags.
        tensor = tensor.resolve_conj().resolve_neg()
    if tensor.requires_grad:
        return _Page.apply(tensor, offloader, *made_from)
    return Paged(offloader.keep(tensor), offloader)


def loaded(tensor: T) -> T:
    """All of a paged tensor, as a plain one in fast memory. Differentiable."""
    if not isinstance(tensor, Paged):
        return tensor
    return cast(T, _Load.apply(tensor) if tensor.requires_grad else _whole(tensor))


def _whole(tensor: Paged) -> Tensor:
    """A copy of what is in a file, or its pages would stay mapped."""
    offloader, values = tensor.offloader, tensor.offloader.load(tensor.backing)
    if offloader.is_slow(values):
        values = values.clone()
        offloader.release(tensor.backing)
    return values.detach()


class _Page(RawFunction):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, offloader: Offloader, *made_from: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*made_from)
        ctx.is_leaf = tensor.is_leaf
        return Paged(offloader.keep(tensor.detach()), offloader)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        others = [None for _ in ctx.saved_tensors]  # Reading them raises after a write.
        return _unshared(loaded(grad), ctx.is_leaf), None, *others


class _Load(RawFunction):
    @staticmethod
    def forward(ctx: Any, tensor: Paged) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.offloader, ctx.is_leaf = tensor.offloader, tensor.is_leaf
        return _whole(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        return _unshared(paged(grad, ctx.offloader), ctx.is_leaf)


def _unshared(grad: Tensor, is_of_leaf: bool) -> Tensor:
    """A leaf keeps a new tensor as its `.grad`, unaware that its memory may be another gradient's too."""
    return grad.clone() if is_of_leaf else grad
