"""Shards a module's embedding tables for the length of a run."""

import copy
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_scalegnn.comm import Grid, GridShape, World
from lightning_scalegnn.datamodule import ScaleGNNDataModule
from lightning_scalegnn.embedding import rows as split
from lightning_scalegnn.embedding.optimizer import empty_rows, fill
from lightning_scalegnn.embedding.rows import TableLayout
from lightning_scalegnn.embedding.stored import StoredRows
from lightning_scalegnn.embedding.table import CurrentBatch, Table
from lightning_scalegnn.embedding.weight import TableWeight
from lightning_scalegnn.graph import node_sets
from lightning_scalegnn.loader import Loader
from lightning_scalegnn.paging import Offloader, Paged
from lightning_scalegnn.sampling import WalkSampler
from lightning_scalegnn.tensor.deferred import before_write

LARGE = 64 << 20
_COPIES = 12  # A table, its gradient and Adam's moments stay in fast memory only within a third of the budget.
# Their step for one weight depends on the others.
_WHOLE_OPTIMIZERS = (torch.optim.LBFGS, torch.optim.Adafactor, torch.optim.Muon)
_ELEMENTWISE = "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD SparseAdam"
_Holders = list[tuple[nn.Module, str]]  # where the module holds a weight, more than once if it is tied
_Batch = Callable[[], CurrentBatch]


class _Sharded(NamedTuple):
    table: Table
    original: Tensor  # the module's own parameter, emptied; or one on the `meta` device
    holders: _Holders
    is_blank: bool


class Tables:
    def __init__(self, is_enabled: bool) -> None:
        self.is_enabled = is_enabled
        self._sharded: list[_Sharded] = []
        self._is_running = False
        self._restored: dict[int, Tensor | StoredRows] = {}  # by the id of a parameter that cannot take them yet

    def __reduce__(self) -> tuple[object, ...]:
        return Tables, (self.is_enabled,)

    def __iter__(self) -> Iterator[Table]:
        return (sharded.table for sharded in self._sharded)

    def __bool__(self) -> bool:
        return bool(self._sharded)

    # A run

    def loadable(self, module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
        """`state` for `load_state_dict`. What a table will take once it is sharded is set aside."""
        state, self._restored = copy.copy(state), {}  # A copy keeps its `_metadata`.
        for name, parameter in module.named_parameters(remove_duplicate=False):
            value = state.get(name)
            if value is None:
                continue
            if isinstance(value, StoredRows) or parameter.is_meta or isinstance(parameter, TableWeight):
                if tuple(value.shape) != tuple(parameter.shape):
                    raise ValueError(
                        f"`{name}` has shape {list(parameter.shape)}, but {list(value.shape)} in the checkpoint."
                    )
                if self._is_running and isinstance(parameter, TableWeight):  # as after `lr_find`'s trial steps
                    fill(parameter.table.local.detach(), parameter.table.rows, value)
                else:
                    self._restored[id(parameter)] = value
                state[name] = parameter.detach()
        return state

    def shard(self, trainer: Trainer, world: World, offloader: Offloader | None, batch: _Batch) -> None:
        """Collective."""
        module, self._sharded, grids = trainer.lightning_module, [], {}
        callbacks = vars(trainer)["callbacks"]
        averages = any("WeightAveraging" in base.__name__ for c in callbacks for base in type(c).__mro__)
        chosen = {id(weight): (name, weight) for name, weight in self._chosen(module, _node_counts(trainer), averages)}
        shapes = [(name, tuple(weight.shape)) for name, weight in chosen.values()]
        if not world.everyone.agree(repr(shapes)):
            raise ValueError("The module's embedding tables differ between ranks. Build it alike on every rank.")
        for name, weight in chosen.values():
            is_cold = offloader is not None and _COPIES * weight.nbytes / world.size > offloader.budget
            if is_cold not in grids:
                grids[is_cold] = Grid(world, GridShape(world.size), offloader if is_cold else None)
            holders = [(m, key) for m in module.modules() for key, p in m._parameters.items() if p is weight]
            self._sharded.append(self._split(name, weight, TableLayout(grids[is_cold], len(weight)), holders, batch))
        self._restored, self._is_running = {}, True
        self._show(TableWeight)

    def initialise(self) -> None:
        """Those that were built on the `meta` device, as their layer would."""
        for _, _, holders, is_blank in self._sharded:
            if is_blank:
                layer = next(layer for layer, _ in holders if isinstance(layer, nn.Embedding | nn.EmbeddingBag))
                layer.reset_parameters()

    @contextmanager
    def as_local(self) -> Iterator[None]:
        """For moving the module and for making its optimizers, the weights are this rank's rows."""
        self._show(lambda table: table.local)
        try:
            yield
        finally:
            self._show(TableWeight)

    def check_optimizers(self, optimizers: list[Optimizer]) -> None:
        for optimizer, (table, original, *_) in ((o, sharded) for o in optimizers for sharded in self._sharded):
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            reason = None
            if any(parameter is original for parameter in parameters):
                reason = "was given it before the run began. Call `self.parameters()` in `configure_optimizers`"
            elif isinstance(optimizer, _WHOLE_OPTIMIZERS) and any(parameter is table.local for parameter in parameters):
                reason = "needs all of it at once. Use another optimizer" if table.rows.group.size > 1 else None
            if reason:
                raise ValueError(
                    f"The table `{table.name}` is sharded, but {type(optimizer).__name__} {reason}, or pass "
                    "`shard_tables=False`."
                )
            is_split = table.rows.group.size > 1 and any(parameter is table.local for parameter in parameters)
            if is_split and not _is_elementwise(optimizer):
                warnings.warn(
                    f"{type(optimizer).__name__} gets only each rank's own rows of the table `{table.name}`. That is "
                    "exact if it updates each row by itself. If it takes a norm of a whole parameter or gradient, as "
                    "LARS, LAMB and SAM do, pass `shard_tables=False`.",
                    stacklevel=1,
                )

    def restore(self, is_in_step: bool, handover: float | None) -> None:
        """A table that was whole is whole again. One from `meta` stays sharded, as it may fit nowhere.

        Args:
            is_in_step: Whether the ranks can still communicate.
            handover: If they are about to end, the memory in which rank 0 may hand a table over.
        """
        self._is_running = False
        for sharded in list(self._sharded):
            table, original, holders, _ = sharded
            table.forget_rows()
            table.mirrors, table.local.grad = [], None
            is_alone = table.rows.group.size == 1
            fits = handover is not None and 2 * original.nbytes <= handover
            has_room = not original.is_meta or fits or (is_alone and not isinstance(table.local, Paged))
            if has_room and (is_in_step or is_alone):
                whole = split.gathered(table.local, table.rows, everywhere=not (fits and original.is_meta))
                if whole is not None and original.is_meta:
                    original = nn.Parameter(whole, original.requires_grad)
                elif whole is not None:
                    original.data = whole
            elif handover is None:
                continue
            elif table.rows.group.rank == 0:
                warnings.warn(
                    f"The table `{table.name}` ends with the ranks. Only a checkpoint keeps it.", stacklevel=1
                )
            self._sharded = [other for other in self._sharded if other is not sharded]
            for layer, key in holders:
                layer._parameters[key] = original  # type: ignore[assignment]

    # Steps

    def before_optimizer_step(self) -> None:
        for table in self:
            table.forget_rows()
            before_write(table.local)

    def update_views(self) -> None:
        """Collective."""
        for table in self:
            table.update_views()

    def _chosen(self, module: nn.Module, node_counts: Collection[int], averages: bool) -> Iterator[tuple[str, Tensor]]:
        for name, layer in module.named_modules():
            weight = layer._parameters.get("weight") if isinstance(layer, nn.Embedding | nn.EmbeddingBag) else None
            if weight is None or is_lazy(weight):
                continue
            must = weight.is_meta or isinstance(weight, TableWeight) or id(weight) in self._restored
            obstacles = {
                "`shard_tables=False`": not self.is_enabled,
                "`max_norm`": layer.max_norm is not None,
                "`scale_grad_by_freq`": layer.scale_grad_by_freq,
                "a callback that averages weights": averages,
            }
            obstacle = next((what for what, holds in obstacles.items() if holds), None)
            if must and obstacle:
                raise ValueError(f"The table `{name}` exists only in shards, which {obstacle} rules out. Drop that.")
            if must or (not obstacle and (len(weight) in node_counts or weight.nbytes > LARGE)):
                yield name, weight
            elif weight.nbytes > LARGE and self.is_enabled:
                warnings.warn(f"Every rank holds all of the table `{name}`, because of {obstacle}.", stacklevel=1)

    def _split(self, name: str, weight: Tensor, rows: TableLayout, holders: _Holders, batch: _Batch) -> _Sharded:
        local, stored = empty_rows(rows, weight.shape[1:], weight.dtype), self._restored.get(id(weight))
        if stored is not None:
            fill(local, rows, stored)
        elif isinstance(weight, TableWeight):
            if weight.table.rows.own != rows.own:
                raise ValueError(f"The table `{name}` was sharded over other ranks. Resume from a checkpoint instead.")
            local.copy_(weight.table.local.detach())
        elif not weight.is_meta:
            split.scatter(weight, rows, local)
        table = Table(name, nn.Parameter(local, weight.requires_grad), rows, batch)
        table.local.table_rows = rows  # type: ignore[attr-defined]
        is_blank = weight.is_meta and stored is None
        if not isinstance(weight, TableWeight):
            for hook in (weight._backward_hooks or {}).values():
                TableWeight(table).register_hook(hook)
            for hook in (weight._post_accumulate_grad_hooks or {}).values():
                TableWeight(table).register_post_accumulate_grad_hook(hook)
        if isinstance(weight, TableWeight):
            weight = nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype, device="meta"), weight.requires_grad)
        elif not weight.is_meta:
            weight.data, weight.grad = weight.new_empty(0, *weight.shape[1:], device="cpu"), None
        return _Sharded(table, weight, holders, is_blank)

    def _show(self, form: Callable[[Table], Tensor]) -> None:
        for table, _, holders, _ in self._sharded:
            shown = form(table)
            for layer, key in holders:
                layer._parameters[key] = shown  # type: ignore[assignment]


@contextmanager
def meta_hidden(module: nn.Module | None) -> Iterator[None]:
    """Lightning ends a run by moving the module to the host, which fails for a weight without values."""
    layers = () if module is None else module.modules()
    blank = [(layer, key, p) for layer in layers for key, p in layer._parameters.items() if p is not None and p.is_meta]
    for layer, key, _ in blank:
        layer._parameters[key] = None
    try:
        yield
    finally:
        for layer, key, parameter in blank:
            layer._parameters[key] = parameter


def _node_counts(trainer: Trainer) -> set[int]:
    """The numbers of rows that mean "one for each node", as far as the Trainer's data tells before it is loaded."""
    loops = trainer.fit_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop
    counts = set()
    sampler: object
    for data in (vars(trainer).get("datamodule"), *(loop._data_source.instance for loop in loops)):
        if isinstance(data, Loader):
            graph, sampler = data.source.graph, data.source
        elif isinstance(data, ScaleGNNDataModule):
            graph, sampler = data._graph, data._walker
        else:
            continue
        counts |= {graph.num_nodes, graph.num_nodes + 1, *(nodes.num_nodes for nodes in node_sets(graph).values())}
        if isinstance(sampler, WalkSampler):
            counts.add(sampler.num_ids)
    return counts - {0}


def _is_elementwise(optimizer: Optimizer) -> bool:
    """Whether its step is one of torch's own that are."""
    owner = next(kind for kind in type(optimizer).__mro__ if "step" in vars(kind))
    return owner.__module__.startswith("torch.optim") and owner.__name__ in _ELEMENTWISE.split()
