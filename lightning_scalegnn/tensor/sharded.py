"""A tensor whose rows are spread over a replica's ranks, with the shape and meaning of the whole."""

import operator
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, cached_property
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from lightning_scalegnn.lazy import Node, all_rows, before_write, may_defer, saving_for_writes
from lightning_scalegnn.lazy.graph import NOBODY, Selected
from lightning_scalegnn.ops.edgewise import Tap
from lightning_scalegnn.ops.executor import Executor
from lightning_scalegnn.paging import Paged, backing, paged
from lightning_scalegnn.tensor import mirror
from lightning_scalegnn.tensor.cache import CacheKey, TensorCache
from lightning_scalegnn.tensor.interception import require_intercepted
from lightning_scalegnn.tensor.layout import Layout
from lightning_scalegnn.utils.callsite import callsite
from lightning_scalegnn.utils.memory import shares_memory

T = TypeVar("T")
Shape = Sequence[int]
Rule = Callable[..., Any]
TorchFunction = Callable[..., Any]  # what `__torch_function__` is given

# From a torch function to `rule(func, *args, **kwargs)`. `rules/` fills it.
RULES: dict[TorchFunction, Rule] = {}
# Tried first, in turn. Each returns a tensor whose values are computed later, or `None`.
RECORDERS: dict[TorchFunction, list[Rule]] = {}
# What runs where there is no rule, and where torch bypassed `__torch_function__`.
FALLBACKS: dict[str, Rule] = {}
# During a part under `torch.compile`, what is asked before those. It returns `NotImplemented` to pass a call on.
TAPES: list[Rule] = []

_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_REWRITTEN_NAMES = frozenset({*_NUMPY_NAMES, "out"})
_HOW_TO_MOVE = {"device", "non_blocking"}
_NO_TRANSFORMS = (
    "`torch.func` transforms, such as `vmap` and `grad`, cannot take a batch's sharded tensors. "
    "Use batched operations and `torch.autograd.grad`."
)


class NoRule(Exception):
    """Raised by a rule, before it changes anything, to pass these arguments on to the gather tier."""


class _Memory(NamedTuple):
    """That of a sharded tensor and its views."""

    storage: "weakref.ref[torch.UntypedStorage]"
    mirrors: list[mirror.Mirror]


class ShardedTensor(Tensor):
    """Wraps this rank's rows. It holds no memory of its own, and autograd sees only the local tensor.

    Attributes:
        rows: The layout of the sharded dim.
        row_dim: The sharded dim.
        node: The recorded op that gives the local rows, if any does. It stays once they are computed.
        pending: What will give the local rows, until something has asked this tensor for them.
    """

    rows: Layout
    row_dim: int
    mirrors: list[mirror.Mirror]  # shared with the tensor's views
    node: Node | None = None
    pending: Node | Callable[[], Tensor] | None = None
    is_gradient = False  # autograd writes to it unseen
    is_permuted = False  # whether its dims lie in memory in another order, as after `.t()`
    _local: Tensor
    _first_memory: _Memory | None = None  # once it has been given other `.data`
    _cached_version = 0  # of the local tensor, when `cache` was taken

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
        self._local, self._cached_version = local, local._version
        if strides is not None:
            steps = [step for step, size in zip(strides, shape, strict=True) if step and size > 1]
            self.is_permuted = steps != sorted(steps, reverse=True)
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
        strides: Shape | None = None,
    ) -> "ShardedTensor":
        """A tensor whose local rows are computed when something first needs them."""
        self = cls._empty(shape, strides, dtype, device, rows, row_dim)
        self.pending = compute
        return self

    @classmethod
    def recorded(cls, node: Node, rows: Layout, device: torch.device, strides: Shape | None = None) -> "ShardedTensor":
        """The tensor that a node will give the local rows of."""
        dim = node.row_dim
        shape = (*node.row_shape[:dim], rows.length, *node.row_shape[dim:])
        self = cls._empty(shape, strides, node.dtype, device, rows, dim)
        self.node = node
        self.pending = node
        node.owner = weakref.ref(self)
        return self

    @classmethod
    def _empty(
        cls, shape: Shape, strides: Shape | None, dtype: torch.dtype, device: torch.device, rows: Layout, dim: int
    ) -> Self:
        kind = (rows.nodes.tensor_class or cls) if cls is ShardedTensor else cls
        self: Any = Tensor._make_wrapper_subclass(kind, shape, strides, dtype=dtype, device=device)
        self.__dict__.update(rows=rows, row_dim=dim, mirrors=[], _shape=torch.Size(shape), _dtype=dtype, _device=device)
        return self

    def replace_node(self, node: Node) -> None:
        """Take the values of another node. Those of the last one have no memory yet."""
        assert self.node is not None
        self.node.owner = NOBODY
        self.node = node
        self.pending = node
        self.cache = TensorCache()
        node.owner = weakref.ref(self)

    def to_local(self) -> Tensor:
        """This rank's rows. Collective where an optimizer's write has yet to reach a view of them."""
        require_intercepted()
        pending = self.pending
        if pending is not None:
            if isinstance(pending, Node):
                self._local = all_rows(pending)
                self._cached_version = pending.first_version
            else:
                self._local = pending()
                self._cached_version = self._local._version
            self.pending = None
        if self.mirrors:
            mirror.update(self.mirrors)
        return self._local

    @cached_property
    def cache(self) -> TensorCache:
        return TensorCache()

    @property
    def waiting_node(self) -> Node | None:
        """Its node, unless this rank has computed that. No collective may depend on this."""
        node = self.node
        return node if node is not None and node.value is None else None

    @property
    def selections(self) -> Sequence[Selected]:
        """Its rows that were computed without the others, and that get part of its gradient."""
        return () if self.node is None else self.node.selections_with_gradient()

    @property
    def taps(self) -> Sequence[Tap]:
        """They get the parts of its gradient that come from programs which computed it along the way."""
        return () if self.node is None else self.node.taps_with_gradient()

    @property
    def is_near_edges(self) -> bool:
        """Whether it was recorded as part of messages, or from their reduction. All ranks agree on that."""
        return self.node is not None and (self.rows.has_gathers or self.node.is_reduced)

    def operand(self) -> "ShardedTensor":
        """The form in which it meets a batch's tensors. Only a table's tensors have another."""
        return self

    def like(self, local: Any, row_dim: int | None = None) -> Any:
        """Wrap the result of a local operation on these rows; tuples are wrapped item by item."""
        if isinstance(local, Tensor):
            if self.pending is None and local is self._local:
                return self
            return ShardedTensor(local, self.rows, self.row_dim if row_dim is None else row_dim)
        if isinstance(local, tuple | list):
            return type(local)([self.like(item, row_dim) for item in local])
        return local

    def like_in_order(self, local: Any, row_dim: int) -> Any:
        """As `like`, for a result that torch would lay out in memory as this tensor is."""
        if not self.is_permuted or not isinstance(local, Tensor) or local is self._local:
            return self.like(local, row_dim)
        twin = torch.empty_like(self.twin())
        return ShardedTensor(in_order_of(twin, local), self.rows, row_dim, twin.stride())

    def viewed(self, local: Tensor, row_dim: int, twin: Tensor, rows: Layout | None = None) -> "ShardedTensor":
        """Wrap a view of the local rows; `twin` is the same view of `self.twin()`."""
        view = ShardedTensor(local, rows or self.rows, row_dim, twin.stride())
        view.mirrors = self.mirrors
        return view

    def alias(self) -> "ShardedTensor":
        """A view of all of it, which autograd tells apart from the tensor itself."""
        view = self.viewed(self.to_local()[...], self.row_dim, self.twin())
        view.cache = self.current_cache()
        return view

    def rebind(self, source: "ShardedTensor") -> None:
        """Take the memory of a tensor with the same layout, and leave the old to its views: `.data =`."""
        local, new = self.to_local(), source.to_local().detach()
        self._require_separate_counts(source)
        old = local.detach()
        for link in self.mirrors:
            link.replace(local, old)
        self.mirrors[:] = [link for link in self.mirrors if not (isinstance(link, mirror.Alias) and link.shard is old)]
        local.data = new
        if isinstance(local, Paged):
            local.backing = backing(new)
        if source.stride() != self.stride():
            self._take_strides(source)
        self.mirrors = source.mirrors
        self.cache = TensorCache()
        self.node = None
        mirror.add(self.mirrors, mirror.Alias(local, new, self.rows.group))

    def _require_separate_counts(self, source: "ShardedTensor") -> None:
        """The local tensor keeps the version counter of its first memory, whose mirrors must not reach the new one."""
        if self._first_memory is None:
            self._first_memory = _Memory(weakref.ref(self._local.untyped_storage()), self.mirrors)
        first = self._first_memory
        if source.mirrors is first.mirrors and first.storage() is not source._local.untyped_storage():
            raise RuntimeError(
                f"At {callsite()}, a sharded tensor's `.data` is assigned other rows of its own memory, so a later "
                "write could be lost. Assign a `.clone()` of them."
            )

    def become(self, view: "ShardedTensor") -> None:
        """Take on the shape of a view of this tensor, for operations such as `unsqueeze_`."""
        view.to_local()
        self._take_strides(view)
        self.__dict__.update(view.__dict__, node=None, cache=view.cache)

    def _take_strides(self, other: "ShardedTensor") -> None:
        with torch._C.DisableTorchFunctionSubclass():
            self.data = other
        self.is_permuted = other.is_permuted

    def twin(self) -> Tensor:
        """A tensor without data that has the global shape and strides, so that all ranks decide alike."""
        with torch._C.DisableTorchFunctionSubclass():
            return torch.empty_strided(self._shape, self.stride(), dtype=self._dtype, device="meta")

    def recall(self, key: CacheKey[T], *given: Hashable) -> T | None:
        return self.current_cache().get(key, *given)

    def remember(self, key: CacheKey[T], work_out: Callable[[], T], *given: Hashable) -> T:
        if (entry := self.recall(key, *given)) is None:
            entry = work_out()
            self.current_cache().put(key, entry, *given)
        return entry

    def current_cache(self) -> TensorCache:
        is_computed = self.pending is None or (self.node is not None and self.node.value is not None)
        if is_computed and (version := self.to_local()._version) != self._cached_version:
            self.cache, self._cached_version = TensorCache(), version
        return self.cache

    @property
    def executor(self) -> Executor:
        """A tensor that the user moved off the grid's device is not offloaded."""
        return self.rows.executor if self.device == self.rows.grid.device else Executor(self.rows.grid)

    # These are read in every layer, so they skip `__torch_function__`.
    shape = property(operator.attrgetter("_shape"))
    dtype = property(operator.attrgetter("_dtype"))
    device = property(operator.attrgetter("_device"))
    ndim = property(lambda self: len(self._shape))
    layout = torch.strided
    is_sparse = is_nested = False
    _shape: torch.Size
    _dtype: torch.dtype

    def dim(self) -> int:
        return len(self._shape)

    def __len__(self) -> int:
        return self._shape[0]

    def is_floating_point(self) -> bool:
        return self._dtype.is_floating_point

    def size(self, dim: int | None = None) -> Any:
        return self._shape if dim is None else self._shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Lightning moves each of a batch's tensors to the device that it is on."""
        device = args[0] if len(args) == 1 and "device" not in kwargs else None if args else kwargs.get("device")
        is_there = isinstance(device, torch.device) and device == self.device and kwargs.keys() <= _HOW_TO_MOVE
        return self if is_there else super().to(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedTensor(shape={list(self.shape)}, dtype={self.dtype}, sharded_dim={self.row_dim})"

    @classmethod
    def __torch_function__(
        cls, func: TorchFunction, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if len(types) > 1 and any(getattr(kind, "outranks_sharded", False) for kind in types):
            return NotImplemented
        if torch._C._functorch.maybe_current_level() is not None:
            raise RuntimeError(_NO_TRANSFORMS)
        if torch._C._is_tracing():
            raise RuntimeError(
                f"At {callsite()}, `torch.jit.trace` records a batch's tensor, so the trace would hold one rank's "
                "rows. Trace before the run, on ordinary tensors."
            )
        require_intercepted()
        if torch.is_inference_mode_enabled():
            with outside_inference_mode():
                return _dispatch(func, args, kwargs or {})
        return _dispatch(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: TorchFunction, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return FALLBACKS["bypassed"](func, *args, **(kwargs or {}))


def wrap_for_transform(wrap: Callable[..., Tensor], tensor: Tensor, /, *args: object, **kwargs: object) -> Tensor:
    """In place of `wrap`, by which a `torch.func` transform takes an argument. Later, nothing shows the transform."""
    if isinstance(tensor, ShardedTensor):
        raise RuntimeError(_NO_TRANSFORMS)
    return wrap(tensor, *args, **kwargs)


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Inference tensors have no version counter, and what is cached of them could not serve a training step."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            yield
    else:
        yield


def operands(value: Any) -> Any:
    """`value` with each sharded tensor in it as an operand. Every layer calls this, so it does without a pytree."""
    if isinstance(value, ShardedTensor):
        return value.operand()
    if type(value) not in (tuple, list, dict):
        return value
    old = list(value.values()) if isinstance(value, dict) else value
    new = [operands(item) for item in old]
    if all(map(operator.is_, new, old)):
        return value  # A layer may write to a list or dict that it was given.
    return dict(zip(value, new, strict=True)) if isinstance(value, dict) else type(value)(new)


def in_order_of(twin: Tensor, local: Tensor) -> Tensor:
    """`local` without gaps, with its dims in memory in the twin's order. It then has every view that the twin has."""
    order = sorted(range(twin.ndim), key=twin.stride().__getitem__, reverse=True)
    return local.permute(order).contiguous().permute([order.index(dim) for dim in range(twin.ndim)])


@cache
def is_in_place(func: TorchFunction) -> bool:
    name = getattr(func, "__name__", "")
    if name.endswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and name not in ("__index__", "__int__", "__invert__"))
    return name.endswith("_")


def writes_in_place(func: TorchFunction, kwargs: dict[str, Any]) -> bool:
    return is_in_place(func) or bool(kwargs.get("inplace"))


def _dispatch(func: TorchFunction, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if kwargs and not (args and _REWRITTEN_NAMES.isdisjoint(kwargs)) and not _is_extension(func):
        kwargs = {_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items()}
        if not args and (first := kwargs.keys() & {"input", "condition", "tensor"}):
            args = (kwargs.pop(min(first)),)
        out = kwargs.pop("out", None)
        if isinstance(out, Tensor):
            with torch._C._DisableAutocast():  # Autocast leaves a call with `out` alone.
                result = func(*args, **kwargs)
            return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
        if out is not None:
            return FALLBACKS["gather"](func, *args, **kwargs, out=out)
    if TAPES and (result := TAPES[-1](func, args, kwargs)) is not NotImplemented:
        return result
    if func in RECORDERS and may_defer():
        for recorder in RECORDERS[func]:
            if (result := recorder(func, *args, **kwargs)) is not None:
                return result
    if args and isinstance(args[0], ShardedTensor) and writes_in_place(func, kwargs):
        before_write(args[0].to_local())
        with saving_for_writes() if args[0].mirrors else nullcontext():  # Its mirror writes to it once more.
            result = _by_rule(func, args, kwargs)
    else:
        result = _by_rule(func, args, kwargs)
    if args and isinstance(args[0], ShardedTensor) and args[0].mirrors:
        mirror.update(args[0].mirrors)
    return _as_torch_would(result, func, args) if isinstance(result, Tensor) else result


def _is_extension(func: TorchFunction) -> bool:
    """Whether it is another package's operator, whose `out` may be an input too, as for a scatter."""
    module = getattr(func, "__module__", None) or ""
    return module.startswith("torch._ops.") and module != "torch._ops.aten"


def _by_rule(func: TorchFunction, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    try:
        return RULES.get(func, FALLBACKS["gather"])(func, *args, **kwargs)
    except NoRule:
        return FALLBACKS["gather"](func, *args, **kwargs)


def _as_torch_would(result: Tensor, func: TorchFunction, args: Sequence[Any]) -> Tensor:
    """A rule may end with a view where torch makes a tensor. A view has no `detach_`, and a write drops its hooks."""
    is_sharded = isinstance(result, ShardedTensor)
    local = vars(result).get("_local") if is_sharded else result if type(result) is Tensor else None
    if local is None or not local._is_view() or getattr(func, "__name__", "") == "__get__":
        return result
    for arg in args:
        if isinstance(arg, ShardedTensor):
            if is_sharded and arg.mirrors is result.mirrors:  # type: ignore[attr-defined]
                return result
        elif isinstance(arg, Tensor) and arg.layout == torch.strided and shares_memory(arg, local):
            return result
    if not isinstance(result, ShardedTensor):
        return result.clone() if result.is_contiguous() else result
    twin = result.twin()  # Local strides differ between ranks.
    return (
        ShardedTensor(local.clone(), result.rows, result.row_dim)
        if local.requires_grad and twin.is_contiguous()
        else result
    )
