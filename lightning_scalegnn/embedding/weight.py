"""What a module sees as the weight of a sharded table: a parameter with the whole table's shape and meaning."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lightning_scalegnn.embedding.rows import gathered
from lightning_scalegnn.embedding.table import Table
from lightning_scalegnn.paging import loaded
from lightning_scalegnn.tensor import NoRule, ShardedTensor, TorchFunction, shard, share
from lightning_scalegnn.tensor.rules.bags import local_bags
from lightning_scalegnn.tensor.rules.convert import METADATA
from lightning_scalegnn.tensor.rules.registry import functions
from lightning_scalegnn.tensor.sharded import is_in_place

_METADATA = {*functions(METADATA), torch._has_compatible_shallow_copy_type}
_CASTS = {*functions("bfloat16 cpu cuda double float half to type")}
_FILLS: set[object] = {Tensor.normal_, Tensor.uniform_}
_FILLS |= {nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_, nn.init.constant_}
_OF_LOCAL = {*functions("_version grad_fn is_leaf requires_grad"), Tensor.requires_grad.__set__}  # type: ignore[attr-defined]


class TableWeight(Tensor):
    """A lookup fetches the rows that it names. Other reads give a sharded tensor, and writes reach the shards."""

    outranks_sharded = True
    _is_param = True  # for `isinstance(weight, nn.Parameter)`
    table: Table

    @staticmethod
    def __new__(cls, table: Table) -> Self:
        self: Any = Tensor._make_wrapper_subclass(cls, table.shape, dtype=table.local.dtype, device=table.local.device)
        self.table = table
        return self

    def as_sharded(self) -> ShardedTensor:
        return self.table.on_replica()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TableWeight(shape={list(self.shape)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: dict) -> "TableWeight":
        table = self.table
        local = table.local.detach().clone().requires_grad_(table.local.requires_grad)
        return TableWeight(Table(table.name, local, table.rows, table.batch))

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        whole = gathered(self.table.local, self.table.rows, everywhere=True)
        return nn.Parameter, (whole, self.table.local.requires_grad)

    @classmethod
    def __torch_function__(
        cls, func: TorchFunction, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        is_grad_enabled = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
            args = args or ([kwargs.pop("tensor")] if "tensor" in kwargs else ())
            try:
                if func in (F.embedding, F.embedding_bag) and isinstance(args[1], cls):
                    return (_embedding if func is F.embedding else _embedding_bag)(*args, **kwargs)
                if args and isinstance(args[0], cls):
                    return _method(func, *args, **kwargs)
            except NoRule:
                pass
            args, kwargs = tree_map_only(cls, cls.as_sharded, (args, kwargs))
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: TorchFunction, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"`{func}` got a sharded table from TorchScript or C++. Pass `shard_tables=False`.")


def _method(func: TorchFunction, weight: TableWeight, *args: Any, **kwargs: Any) -> Any:
    table, local = weight.table, weight.table.local
    if func in _OF_LOCAL or func is Tensor.requires_grad_:
        result = func(local, *args, **kwargs)
        return weight if result is local else result
    if func is Tensor.register_hook:
        return local.register_hook(partial(_hooked, table, *args, **kwargs))
    if func is Tensor.register_post_accumulate_grad_hook:
        return local.register_post_accumulate_grad_hook(lambda _: args[0](weight))
    if func == Tensor.grad.__get__:  # type: ignore[union-attr]
        return None if local.grad is None else _gradient(table, local.grad)
    if func == Tensor.grad.__set__:  # type: ignore[union-attr]
        local.grad = None if args[0] is None else _own(table, args[0]).clone()
        return None
    if func == Tensor.data.__set__:  # type: ignore[attr-defined]
        return None if args[0] is weight else func(table.on_all_ranks(), *args)
    if func in (Tensor.detach, Tensor.data.__get__):  # type: ignore[attr-defined]
        return table.on_all_ranks()
    if func in _CASTS and func(probe := local.new_empty(0), *args, **kwargs) is probe:
        return weight
    if func in _FILLS and kwargs.get("generator") is None:
        table.fill(lambda run: func(run, *args, **kwargs))
        return weight
    if is_in_place(func):
        if torch.is_grad_enabled() and local.requires_grad:
            raise RuntimeError("a leaf Variable that requires grad is being used in an in-place operation.")
        result = func(table.on_all_ranks(), *args, **kwargs)
        return None if result is None else weight
    if func is Tensor.__getitem__ and isinstance(args[0], Tensor) and args[0].dtype in (torch.long, torch.int):
        return _look_up(table, args[0], wrap=True)
    if func is Tensor.__getitem__ and not torch.is_grad_enabled() and isinstance(args[0], int | slice):
        return table.on_all_ranks()[args[0]]  # It may be written to.
    raise NoRule


def _own(table: Table, value: Tensor) -> Tensor:
    return table.rows.executor.place(share(value, table.rows, 0))


def _gradient(table: Table, grad: Tensor) -> Tensor:
    """A sparse one is read as a dense copy."""
    rows = ShardedTensor.deferred(grad.to_dense, table.rows, 0, table.shape, grad.dtype, grad.device)
    rows.is_gradient = True
    return rows if grad.is_sparse else table.watched(rows)


def _hooked(table: Table, hook: Callable[[Tensor], Tensor | None], grad: Tensor) -> Tensor | None:
    result = hook(_gradient(table, grad))
    table.flush_writes()
    if result is None:
        return None
    return _own(table, result).sparse_mask(grad.coalesce()) if grad.is_sparse else _own(table, result)


def _look_up(
    table: Table, index: Tensor, sparse: bool = False, padding: int | None = None, wrap: bool = False
) -> Tensor:
    if index.is_floating_point() or index.dtype == torch.bool:
        raise TypeError(f"The ids for the table `{table.name}` have dtype {index.dtype}, but must be integers.")
    if not isinstance(index, ShardedTensor):
        if index.ndim == 0:
            return _look_up(table, index[None], sparse, padding, wrap)[0]
        dim = index.shape.index(max(index.shape))
        index = shard(index.to(table.local.device), table.like().block_distributed(index.size(dim)), dim)
    ids = index.to_local()
    rows, places, _ = table.look_up(ids.reshape(-1), sparse, padding, wrap)
    return index.like(rows.index_select(0, places).view(*ids.shape, *table.shape[1:]))


def _check_options(weight: TableWeight, options: dict[str, Any]) -> int | None:
    if options.get("max_norm") is not None or options.get("scale_grad_by_freq"):
        raise ValueError(
            f"The table `{weight.table.name}` is sharded, and so takes neither `max_norm` nor `scale_grad_by_freq`. "
            "Leave them out, or pass `shard_tables=False`."
        )
    return None if options.get("padding_idx") is None else options["padding_idx"] % len(weight.table)


def _embedding(input: Tensor, weight: TableWeight, **options: Any) -> Tensor:
    return _look_up(weight.table, input, options["sparse"], _check_options(weight, options))


def _embedding_bag(input: Tensor, weight: TableWeight, **options: Any) -> Tensor:
    table, padding = weight.table, _check_options(weight, options)
    bags = local_bags(input, table.like(), options)
    rows, places, padding = table.look_up(bags.ids, options["sparse"], padding)
    return bags.pooled(places, loaded(rows), mode=options["mode"], padding_idx=padding)
