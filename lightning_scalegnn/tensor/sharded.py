"""A tensor whose rows are spread over a replica's ranks, with the shape and meaning of the whole."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from lightning_scalegnn.ops.executor import Executor
from lightning_scalegnn.paging import Paged, paged
from lightning_scalegnn.tensor import deferred, mirror
from lightning_scalegnn.tensor.cache import CacheKey, TensorCache
from lightning_scalegnn.tensor.layout import Layout
from lightning_scalegnn.utils.callsite import frames

T = TypeVar("T")
Shape = Sequence[int]
Rule = Callable[..., Any]
TorchFunction = Callable[..., Any]  # what `__torch_function__` is given

# From a torch function to `rule(func, *args, **kwargs)`. `rules/` fills it.
RULES: dict[TorchFunction, Rule] = {}
# Tried first. Each returns a tensor whose values are computed later, or `None`.
DEFERRING_RULES: dict[TorchFunction, Rule] = {}
# What runs where there is no rule, and where torch bypassed `__torch_function__`.
FALLBACKS: dict[str, Rule] = {}

_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_NO_TRANSFORMS = (
    "`torch.func` transforms, such as `vmap` and `grad`, cannot take a batch's sharded tensors. "
    "Use batched operations and `torch.autograd.grad`."
)


class NoRule(Exception):
    """Raised by a rule, before it changes anything, to pass these arguments on to the gather tier."""


class ShardedTensor(Tensor):
    """Wraps this rank's rows. It holds no memory of its own, and autograd sees only the local tensor.

    Attributes:
        rows: The layout of the sharded dim.
        row_dim: The sharded dim.
    """

    rows: Layout
    row_dim: int
    cache: TensorCache
    mirrors: list[mirror.Mirror]  # shared with the tensor's views
    single_rows: dict[int, tuple[bool, Tensor]]  # rows read by position, and the grad mode then
    pending: Callable[[], Tensor] | None
    selections: Sequence[tuple[Tensor, Tensor]] = ()  # selected rows that were computed without the others
    is_gradient = False  # autograd writes to it unseen
    _local: Tensor

    @staticmethod
    def __new__(cls, local: Tensor, rows: Layout, row_dim: int = 0, strides: Shape | None = None) -> Self:
        if strides is None and not local.is_contiguous():  # Views are planned on the global strides, so match them.
            is_leaf = local.is_leaf and local.requires_grad
            local = local.detach().contiguous().requires_grad_() if is_leaf else local.contiguous()
        offloader = rows.grid.offloader
        if offloader is not None and not isinstance(local, Paged) and local.device == offloader.device:
            is_leaf = local.is_leaf and local.requires_grad
            local = paged(local.detach(), offloader).requires_grad_() if is_leaf else paged(local, offloader)
        shape = list(local.shape)
        shape[row_dim] = rows.length
        self = cls._empty(shape, strides, local.dtype, local.device, rows, row_dim)
        self._local, self.cache.version = local, local._version
        return self

    @classmethod
    def deferred(
        cls,
        compute: Callable[[], Tensor],
        rows: Layout,
        row_dim: int,
        shape: Shape,
        dtype: torch.dtype,
        device: torch.device,
    ) -> "ShardedTensor":
        """A tensor whose local rows are computed when something first needs them."""
        self = cls._empty(shape, None, dtype, device, rows, row_dim)
        self.pending = compute
        return self

    @classmethod
    def _empty(
        cls, shape: Shape, strides: Shape | None, dtype: torch.dtype, device: torch.device, rows: Layout, dim: int
    ) -> Self:
        self: Any = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
        self.__dict__.update(rows=rows, row_dim=dim, cache=TensorCache(), mirrors=[], single_rows={}, pending=None)
        self.__dict__.update(_shape=torch.Size(shape), _dtype=dtype, _device=device)
        return self

    def to_local(self) -> Tensor:
        """This rank's rows. Collective where a write to a gathered view has yet to reach them."""
        if self.pending is not None:
            self._local, self.pending = self.pending(), None
            self.cache.version = self._local._version
        if self.mirrors:
            mirror.update(self.mirrors)
        return self._local

    def like(self, local: Any, row_dim: int | None = None) -> Any:
        """Wrap the result of a local operation on these rows; tuples are wrapped item by item."""
        if isinstance(local, Tensor):
            if self.pending is None and local is self._local:
                return self
            return ShardedTensor(local, self.rows, self.row_dim if row_dim is None else row_dim)
        if isinstance(local, tuple | list):
            return type(local)([self.like(item, row_dim) for item in local])
        return local

    def viewed(self, local: Tensor, row_dim: int, twin: Tensor, rows: Layout | None = None) -> "ShardedTensor":
        """Wrap a view of the local rows; `twin` is the same view of `self.twin()`."""
        view = ShardedTensor(local, rows or self.rows, row_dim, twin.stride())
        view.mirrors = self.mirrors
        return view

    def become(self, view: "ShardedTensor") -> None:
        """Take on the shape of a view of this tensor, for operations such as `unsqueeze_`."""
        with torch._C.DisableTorchFunctionSubclass():
            self.data = view
        self.__dict__.update(view.__dict__)

    def twin(self) -> Tensor:
        """A tensor without data that has the global shape and strides, so that all ranks decide alike."""
        with torch._C.DisableTorchFunctionSubclass():
            return torch.empty_strided(self._shape, self.stride(), dtype=self._dtype, device="meta")

    def recall(self, key: CacheKey[T], *given: Hashable) -> T | None:
        return self._current_cache().get(key, *given)

    def remember(self, key: CacheKey[T], work_out: Callable[[], T], *given: Hashable) -> T:
        if (entry := self.recall(key, *given)) is None:
            entry = work_out()
            self._current_cache().put(key, entry, *given)
        return entry

    def _current_cache(self) -> TensorCache:
        if self.pending is None:
            self.cache.require_version(self.to_local()._version)
        return self.cache

    @property
    def executor(self) -> Executor:
        """A tensor that the user moved off the grid's device is not offloaded."""
        return self.rows.executor if self.device == self.rows.grid.device else Executor(self.rows.grid)

    # These are read in every layer, so they skip `__torch_function__`.
    shape = property(lambda self: self._shape)
    dtype = property(lambda self: self._dtype)
    device = property(lambda self: self._device)
    ndim = property(lambda self: len(self._shape))
    _shape: torch.Size
    _dtype: torch.dtype

    def dim(self) -> int:
        return len(self._shape)

    def size(self, dim: int | None = None) -> Any:
        return self._shape if dim is None else self._shape[dim]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedTensor(shape={list(self.shape)}, dtype={self.dtype}, sharded_dim={self.row_dim})"

    @classmethod
    def __torch_function__(
        cls, func: TorchFunction, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if any(getattr(kind, "outranks_sharded", False) for kind in types):
            return NotImplemented
        if torch._C._functorch.maybe_current_level() is not None:
            raise RuntimeError(_NO_TRANSFORMS)
        if torch.is_inference_mode_enabled():
            # Inference tensors have no version counter, and could not be used in the next training step.
            with torch.inference_mode(False), torch.no_grad():
                return _dispatch(func, args, kwargs or {})
        return _dispatch(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: TorchFunction, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # A transform has set its level aside by the time that it gets here.
        if any(frame.f_globals.get("__name__", "").startswith("torch._functorch") for _, frame in frames()):
            raise RuntimeError(_NO_TRANSFORMS)
        return FALLBACKS["bypassed"](func, *args, **(kwargs or {}))


@cache
def is_in_place(func: TorchFunction) -> bool:
    name = getattr(func, "__name__", "")
    if name.endswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and name not in ("__index__", "__int__", "__invert__"))
    return name.endswith("_")


def writes_in_place(func: TorchFunction, kwargs: dict[str, Any]) -> bool:
    return is_in_place(func) or bool(kwargs.get("inplace"))


def _dispatch(func: TorchFunction, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if kwargs:
        kwargs = {_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items()}
        if not args and (first := kwargs.keys() & {"input", "condition"}):
            args = (kwargs.pop(min(first)),)
        out = kwargs.pop("out", None)
        if isinstance(out, Tensor):
            result = func(*args, **kwargs)
            return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
        if out is not None:
            return FALLBACKS["gather"](func, *args, **kwargs, out=out)
    if func in DEFERRING_RULES and (result := DEFERRING_RULES[func](func, *args, **kwargs)) is not None:
        return result
    if args and isinstance(args[0], ShardedTensor) and writes_in_place(func, kwargs):
        deferred.before_write(args[0].to_local())
        if func is not Tensor.requires_grad_:
            args[0].selections = ()  # They belong to the values that are overwritten.
    try:
        result = RULES.get(func, FALLBACKS["gather"])(func, *args, **kwargs)
    except NoRule:
        result = FALLBACKS["gather"](func, *args, **kwargs)
    if args and isinstance(args[0], ShardedTensor) and args[0].mirrors:
        mirror.update(args[0].mirrors)  # An ordinary mirror cannot notice that it is read.
    return result
