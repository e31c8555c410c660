"""What a module sees as the weight of a sharded table: a sharded tensor that is a parameter."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_scalegnn.batch.attributes import NODE_IDS
from lightning_scalegnn.batch.fixed_indices import is_identity, is_renumbered
from lightning_scalegnn.embedding.rows import gathered, layout_on
from lightning_scalegnn.embedding.spread import SpreadTensor, sparse_gradient, written_by
from lightning_scalegnn.embedding.table import EmbeddingTable
from lightning_scalegnn.tensor import Layout, NoRule, ShardedTensor, TorchFunction, shard
from lightning_scalegnn.tensor.mirror import Mirror
from lightning_scalegnn.tensor.redistribute import share
from lightning_scalegnn.tensor.rules.bags import local_bags
from lightning_scalegnn.tensor.rules.convert import METADATA
from lightning_scalegnn.tensor.rules.registry import functions
from lightning_scalegnn.tensor.sharded import RULES, operands, outside_inference_mode

_CASTS = {*functions("bfloat16 cpu cuda double float half to type")}
_LIKE = {torch.empty_like, torch.full_like, torch.ones_like, torch.zeros_like}
_FILLS: set[object] = {Tensor.normal_, Tensor.uniform_}
_FILLS |= {nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_, nn.init.constant_}
_SETTERS: set[object] = {Tensor.data.__set__, Tensor.grad.__set__, Tensor.requires_grad.__set__}  # type: ignore[attr-defined, union-attr]
_AUTOGRAD = """
    data detach grad grad_fn is_leaf output_nr register_hook register_post_accumulate_grad_hook requires_grad
    retain_grad retains_grad
"""
# These are about the parameter itself, rather than its values.
_OF_PARAMETER = {*functions(f"{METADATA} {_AUTOGRAD} __format__ _version data_ptr"), *_SETTERS, torch.autograd.grad}


class TableWeight(SpreadTensor):
    """Its rows lie on all ranks, and its local tensor is the parameter that the optimizer has.

    The rules of any sharded tensor apply, with three additions. A lookup fetches just the rows that it names. Any other
    read first moves the rows to the batch's grid. A random fill draws the same values for any number of ranks.
    """

    _is_param = True  # for `isinstance(weight, nn.Parameter)`
    table: EmbeddingTable
    emptied: Tensor | None = None  # what the user's parameter was before it became this, without its values

    @staticmethod
    def __new__(cls, table: EmbeddingTable) -> Self:
        self = cls._empty(table.shape, None, table.local.dtype, table.local.device, table.rows, 0)
        self.table, self._local = table, table.local
        return self

    @property
    def mirrors(self) -> list[Mirror]:
        return self.table.mirrors

    @mirrors.setter
    def mirrors(self, mirrors: list[Mirror]) -> None:
        self.table.mirrors = mirrors

    def operand(self) -> ShardedTensor:
        return self.table.on_replica()

    def rebind(self, source: ShardedTensor) -> None:
        super().rebind(source)
        self.table.forget_rows()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TableWeight(shape={list(self.shape)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: dict) -> "TableWeight":
        table = self.table
        local = table.local.detach().clone().requires_grad_(table.local.requires_grad)
        return TableWeight(EmbeddingTable(table.name, local, table.rows, table.batch))

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        whole = gathered(self.table.local, self.table.rows, everywhere=True)
        return nn.Parameter, (whole, self.table.local.requires_grad)

    @classmethod
    def __torch_function__(
        cls, func: TorchFunction, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        args = args or ((kwargs.pop("tensor"),) if "tensor" in kwargs else ())  # as `nn.init` passes it
        with outside_inference_mode():
            try:
                return _of_table(func, *args, **kwargs)
            except NoRule:
                pass
            if func in _OF_PARAMETER or isinstance(written_by(func, args, kwargs), SpreadTensor):
                return super().__torch_function__(func, types, args, kwargs)
            if not torch.is_grad_enabled() and _has_replicas(args[:1]):
                return func(args[0].detach(), *args[1:], **kwargs)  # so that the result can be written back to it
            moved = operands(tuple(args))
            result = func(*moved, **operands(kwargs))
            return args[0] if args and result is moved[0] else result


def _has_replicas(weights: Sequence[object]) -> bool:
    return any(isinstance(weight, TableWeight) and weight.table.batch().grid.shape.data > 1 for weight in weights)


def _of_table(func: TorchFunction, first: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Raises `NoRule` for what a table does as any sharded tensor does."""
    if func in (F.embedding, F.embedding_bag) and isinstance(args[0], TableWeight):
        return (_embedding if func is F.embedding else _embedding_bag)(first, *args, **kwargs)
    if func is torch.autograd.grad:
        _require_own_gradients(args[0])
    if func is torch._has_compatible_shallow_copy_type:
        return True
    if not isinstance(first, TableWeight):
        raise NoRule
    table = first.table
    if func in _CASTS and not any(isinstance(arg, Tensor) for arg in (*args, *kwargs.values())):
        if func(probe := table.local.new_empty(0), *args, **kwargs) is probe:
            return first
    elif func == Tensor.grad.__get__ and getattr(table.local.grad, "is_sparse", False):  # type: ignore[union-attr]
        return sparse_gradient(RULES[func](func, first), table.local.grad)
    elif func == Tensor.grad.__set__ and getattr(args[0], "is_sparse", False):  # type: ignore[union-attr]
        table.local.grad = _own_entries(table, args[0])
        return None
    elif func in _LIKE and not table.rows.grid.world.ledger.is_in_step:
        return func(first.detach(), *args, **kwargs)  # An optimizer's state lies where the table does.
    elif func is Tensor.register_hook:
        return _register_hook(first, *args, **kwargs)
    elif func in _FILLS and kwargs.get("generator") is None:
        table.fill(lambda run: func(run, *args, **kwargs))
        return first
    elif func is Tensor.__getitem__:
        if isinstance(key := args[0], Tensor) and key.ndim and key.dtype in (torch.long, torch.int):
            return _look_up(table, key, wrap=True)
        if isinstance(key, int | slice) and not torch.is_grad_enabled():
            return first.detach()[key]  # No need to move all rows for these.
    raise NoRule


def _own_entries(table: EmbeddingTable, gradient: Tensor) -> Tensor:
    """This rank's part of a sparse gradient that the user assigns. It stays sparse, as SparseAdam needs it."""
    if isinstance(gradient, SpreadTensor):
        if gradient.entries is not None and gradient.rows is table.rows:
            return gradient.entries
        return table.rows.executor.plain(share(gradient, table.rows, 0)).to_sparse(1)
    gradient = gradient.coalesce() if gradient.sparse_dim() == 1 else gradient.to_dense().to_sparse(1)
    places = table.rows.places(gradient.indices()[0]) - table.rows.own.start
    is_own = (places >= 0) & (places < table.rows.size)
    return torch.sparse_coo_tensor(
        places[is_own][None], gradient.values()[is_own], table.local.shape, check_invariants=False
    )


def _register_hook(weight: TableWeight, hook: Callable[[Tensor], Any]) -> object:
    def hooked(grad: SpreadTensor) -> object:
        is_sparse = grad.pending is not None  # Only then has its dense form yet to be made.
        return hook(sparse_gradient(grad, None) if is_sparse else grad)

    return RULES[Tensor.register_hook](Tensor.register_hook, weight, hooked)


def _require_own_gradients(inputs: Sequence[Tensor]) -> None:
    for weight in inputs:
        if isinstance(weight, TableWeight) and weight.table.batch().grid.shape.data > 1:
            raise RuntimeError(
                f"`torch.autograd.grad` cannot give one replica's gradient of the table `{weight.table.name}`, since "
                "all replicas share its rows. Ask for the gradient of the rows that were looked up, or pass "
                "`shard_tables=False`."
            )


def _look_up(
    table: EmbeddingTable, index: Tensor, sparse: bool = False, padding: int | None = None, wrap: bool = False
) -> Tensor:
    if index.is_floating_point() or index.dtype == torch.bool:
        raise TypeError(f"The ids for the table `{table.name}` have dtype {index.dtype}, but must be integers.")
    if not isinstance(index, ShardedTensor):
        if index.ndim == 0:
            return _look_up(table, index[None], sparse, padding, wrap)[0]
        dim = index.shape.index(max(index.shape))
        index = shard(index.to(table.local.device), _layout_of_ids(table, index, dim), dim)
    nodes = index.recall(NODE_IDS)
    if nodes in table.batch().nodes and nodes is not None and table.has_rows_of(nodes):
        return ShardedTensor(table.rows_of(nodes, sparse, padding), nodes)
    ids = index.to_local()
    rows, places, _ = table.look_up(ids.reshape(-1), sparse, padding, wrap)
    # As torch's own result, it is no view. A write to a view would drop its hooks.
    return index.like(torch.ops.aten._unsafe_view(rows.index_select(0, places), [*ids.shape, *table.shape[1:]]))


def _layout_of_ids(table: EmbeddingTable, ids: Tensor, dim: int) -> Layout:
    """Rows that come in the graph's order, as for `torch.arange(num_nodes)`, must not pass for the batch's."""
    like = table.batch().like()
    rows = like.block_distributed(ids.size(dim))
    if is_renumbered(rows) and rows.length == len(table) and is_identity(ids):
        return layout_on(rows.grid, rows.length, like)
    return rows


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
    bags = local_bags(input, table.batch().like(), options)
    rows, places, padding = table.look_up(bags.ids, options["sparse"], padding)
    return bags.pooled(places, table.rows.executor.plain(rows), mode=options["mode"], padding_idx=padding)
