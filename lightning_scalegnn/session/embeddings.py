"""Shards a module's embedding tables for the length of a run.

The user's parameter itself becomes the sharded weight, so every list, optimizer and callback that holds it stays right.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_scalegnn.comm import Grid, GridShape, RunContext, World
from lightning_scalegnn.embedding import identity
from lightning_scalegnn.embedding import rows as split
from lightning_scalegnn.embedding.checkpoint import read_whole
from lightning_scalegnn.embedding.optimizer import empty_rows, fill, shard_state
from lightning_scalegnn.embedding.rows import TableLayout
from lightning_scalegnn.embedding.stored import StoredRows
from lightning_scalegnn.embedding.table import CurrentBatch, EmbeddingTable
from lightning_scalegnn.embedding.weight import TableWeight
from lightning_scalegnn.paging import Offloader, Paged
from lightning_scalegnn.session import table_choice
from lightning_scalegnn.session.generators import Generators
from lightning_scalegnn.session.options import Driver
from lightning_scalegnn.session.table_choice import LARGE, exists_only_in_shards
from lightning_scalegnn.utils.callsite import callsite
from lightning_scalegnn.utils.randomness import RandomStream
from lightning_scalegnn.utils.units import format_bytes

_COPIES = 12  # A table, its gradient and Adam's moments stay in fast memory only within a third of the budget.
_DROPPED_AT = "_scalegnn_dropped_at"
_Batch = Callable[[], CurrentBatch]


class _Planned(NamedTuple):
    name: str
    weight: Tensor
    rows: TableLayout
    batch: _Batch


class Tables:
    def __init__(self, is_enabled: bool) -> None:
        self.is_enabled = is_enabled
        self._module = nn.Module()  # of the latest run
        self._weights: list[TableWeight] = []
        self._waiting: list[_Planned] = []  # whole until the optimizers are known
        self._blank: list[TableWeight] = []
        self._is_running = self._hands_over = False
        self._restored: dict[int, Tensor | StoredRows] = {}  # by the id of a parameter that cannot take them yet

    def __reduce__(self) -> tuple[object, ...]:
        return Tables, (self.is_enabled,)

    def __iter__(self) -> Iterator[EmbeddingTable]:
        return (weight.table for weight in self._weights)

    def __bool__(self) -> bool:
        return bool(self._weights)

    @property
    def are_offloaded(self) -> bool:
        """Whether any is in slow memory, or is about to be."""
        return any(table.rows.grid.offloader is not None for table in (*self, *self._waiting))

    def loadable(self, module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
        """`state` for `load_state_dict`. What a table will take once it is sharded is set aside."""
        state, self._restored = copy.copy(state), {}  # A copy keeps its `_metadata`.
        for name, parameter in module.named_parameters(remove_duplicate=False):
            value = state.get(name)
            if value is None:
                continue
            is_for_later = isinstance(value, StoredRows) and not self._is_running
            if is_for_later or exists_only_in_shards(parameter):
                if tuple(value.shape) != tuple(parameter.shape):
                    raise ValueError(
                        f"`{name}` has shape {list(parameter.shape)}, but {list(value.shape)} in the checkpoint."
                    )
                if self._is_running and isinstance(parameter, TableWeight):  # as after `lr_find`'s trial steps
                    fill(parameter.table.local.detach(), parameter.table.rows, value)
                else:
                    self._restored[id(parameter)] = value
                state[name] = parameter.detach()
        return read_whole(state)

    def shard(
        self, module: nn.Module, driver: Driver, world: World, offloader: Offloader | None, batch: _Batch
    ) -> None:
        """Shard the tables that exist in no other form. The others wait for `shard_waiting`. Collective."""
        self._module = module
        self._weights = []
        self._blank = []
        self._is_running = True
        self._hands_over = False
        self.shard_more(driver, world, offloader, batch)

    def shard_more(self, driver: Driver, world: World, offloader: Offloader | None, batch: _Batch) -> None:
        """As `shard`, for the tables that the module has gained since. Collective."""
        self._waiting = []
        done = set(map(id, self._weights))
        candidates = table_choice.candidates(self._module, driver, self.is_enabled, self._restored)
        chosen = [(name, weight) for name, weight in candidates if id(weight) not in done]
        shapes = [(name, tuple(weight.shape), exists_only_in_shards(weight)) for name, weight in chosen]
        if not world.everyone.agree(repr(shapes)):
            raise ValueError("The module's embedding tables differ between ranks. Build it alike on every rank.")
        grids = {}
        for name, weight in chosen:
            is_cold = offloader is not None and _COPIES * weight.nbytes / world.size > offloader.budget
            if is_cold not in grids:
                grids[is_cold] = Grid(world, GridShape(world.size), offloader if is_cold else None)
            planned = _Planned(name, weight, TableLayout(grids[is_cold], len(weight)), batch)
            if exists_only_in_shards(weight):
                self._split(planned)
                continue
            self._waiting.append(planned)
            if weight.nbytes <= LARGE and offloader is None:  # Any other may not fit there while it is whole.
                move_table(weight, world.device)
        waiting = {id(planned.weight) for planned in self._waiting}
        for parameter in self._module.parameters():
            if id(parameter) not in waiting:
                self._load_whole(parameter)

    def keep_only(self, parameters: Iterable[Tensor]) -> None:
        """Let go of the tables that are none of these."""
        kept = set(map(id, parameters))
        self._weights = [weight for weight in self._weights if id(weight) in kept]

    def require_room_for_handover(self, memory: float) -> None:
        """For a `fit` whose ranks end with it. Rank 0 will hand each table to the process that started them."""
        for table in self:
            if (needed := 2 * table.shape.numel() * table.local.itemsize) > memory:
                raise MemoryError(
                    f"The trained table `{table.name}` would be lost: forked or spawned ranks end with `fit`, and "
                    f"handing it to this process needs {format_bytes(needed)}, but a rank has {format_bytes(memory)}. "
                    'Train from a script with `start_method="popen"`, whose ranks keep their rows.'
                )
        self._hands_over = True

    def initialise(self, world: World, strict: bool) -> None:
        """Those that were built on the `meta` device, as their layer would. An optimizer may copy them. Collective."""
        if not self._blank:
            return
        Generators(world.device).align(world.everyone)
        world.start_run(RunContext(strict=strict, random=RandomStream(torch.initial_seed())))
        for weight in self._blank:
            holders = [layer for layer, _, parameter in _parameters(self._module) if parameter is weight]
            layer = next(layer for layer in holders if isinstance(layer, nn.Embedding | nn.EmbeddingBag))
            layer.reset_parameters()
        self._blank = []

    def left_in_place(self) -> AbstractContextManager[None]:
        """While the module moves to its device, which may replace its parameters."""
        weights = [*self._weights, *(planned.weight for planned in self._waiting)]
        return _shown(self._module, {id(weight): None for weight in weights})

    def shard_waiting(self, optimizers: Sequence[Optimizer]) -> None:
        """Collective."""
        waiting, self._waiting = self._waiting, []
        for planned in waiting:
            name, weight, rows, _ = planned
            allowed = table_choice.optimizers_allow(name, weight, optimizers)
            allowed = allowed and table_choice.views_allow(name, weight, rows.grid.device)
            if rows.group.all_reduce_ints([allowed], "min")[0]:
                sharded = self._split(planned)
                for optimizer in optimizers:
                    shard_state(optimizer, sharded)
            else:
                self._load_whole(weight)
                move_table(weight, rows.grid.device)

    def as_local(self) -> AbstractContextManager[None]:
        """For moving the module to the host, the weights are this rank's rows."""
        return _shown(self._module, {id(weight): weight.table.local for weight in self._weights})

    def restore(self, is_in_step: bool, is_ending: bool) -> None:
        """A table that was whole is whole again. One from `meta` stays sharded, as it may fit nowhere.

        Args:
            is_in_step: Whether the ranks can still communicate.
            is_ending: Whether they are about to end. Only after a `fit` does their parent take any weights.
        """
        self._is_running, self._restored, self._waiting = False, {}, []
        weights, self._weights = self._weights, []
        for weight in weights:
            table, was_meta = weight.table, identity.emptied(weight).is_meta
            table.forget_rows()
            table.mirrors, table.local.grad = [], None
            is_alone = table.rows.group.size == 1
            has_room = not was_meta or self._hands_over or (is_alone and not isinstance(table.local, Paged))
            if has_room and (is_in_step or is_alone):
                is_for_parent = was_meta and is_ending
                identity.make_ordinary(weight, split.gathered(table.local, table.rows, everywhere=not is_for_parent))
            elif is_ending:
                identity.make_ordinary(weight, None)
            else:
                self._weights.append(weight)

    def update_views(self) -> None:
        """Collective. It also frees the copies that a step made of a table which no optimizer has."""
        for weight in self._weights:
            weight.table.update_views()

    def _split(self, planned: _Planned) -> TableWeight:
        name, weight, rows, batch = planned
        local, stored = empty_rows(rows, weight.shape[1:], weight.dtype), self._restored.pop(id(weight), None)
        is_blank = stored is None and weight.is_meta
        if is_blank:
            _require_nothing_dropped(name, self._module.get_submodule(name))
        if stored is not None:
            fill(local, rows, stored)
        elif isinstance(weight, TableWeight):
            if weight.table.rows.own != rows.own:
                raise ValueError(f"The table `{name}` was sharded over other ranks. Resume from a checkpoint instead.")
            local.copy_(weight.table.local.detach())
        elif not is_blank:
            split.scatter(weight, rows, local)
        sharded = identity.make_sharded(
            weight, EmbeddingTable(name, nn.Parameter(local, weight.requires_grad), rows, batch)
        )
        self._weights.append(sharded)
        if is_blank:
            self._blank.append(sharded)
        return sharded

    def _load_whole(self, parameter: Tensor) -> None:
        if (stored := self._restored.pop(id(parameter), None)) is not None:
            parameter.detach().copy_(read_whole(stored))


def large_tables(module: nn.Module) -> list[Tensor]:
    """The weights that a device may not hold whole, or that have no values to move."""
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
    weights = [weight for layer in layers if (weight := layer._parameters.get("weight")) is not None]
    return [
        weight for weight in weights if not is_lazy(weight) and (exists_only_in_shards(weight) or weight.nbytes > LARGE)
    ]


def move_without_tables(module: nn.Module, device: torch.device) -> None:
    """Its `large_tables` stay where they are, until they are sharded or `move_table` is called."""
    with _shown(module, dict.fromkeys(map(id, large_tables(module)))):
        module.to(device)


def move_table(weight: Tensor, device: torch.device) -> None:
    if weight.device != device:
        identity.take_values(weight, weight.detach().to(device))


def note_dropped_values(layer: nn.Embedding | nn.EmbeddingBag, loaded: object) -> None:
    """After `load_state_dict`, which copies nothing into a weight on the `meta` device."""
    weight = layer._parameters.get("weight")
    if weight is not None and weight.is_meta and isinstance(loaded, Tensor) and not loaded.is_meta:
        vars(layer)[_DROPPED_AT] = str(callsite())


def _require_nothing_dropped(name: str, layer: nn.Module) -> None:
    if line := vars(layer).get(_DROPPED_AT):
        raise ValueError(
            f"The table `{name}` would start from random values: it is on the `meta` device, so torch dropped those "
            f"that were loaded at {line}. Pass `ckpt_path` to the Trainer, or `assign=True` to `load_state_dict`."
        )


def meta_hidden(module: nn.Module | None) -> AbstractContextManager[None]:
    """Lightning ends a run by moving the module to the host, which fails for a weight without values."""
    module = nn.Module() if module is None else module
    return _shown(module, {id(parameter): None for parameter in module.parameters() if parameter.is_meta})


@contextmanager
def _shown(module: nn.Module, stand_ins: dict[int, Any]) -> Iterator[None]:
    """The module holds these in place of the parameters with those ids."""
    places = [(layer, key, parameter) for layer, key, parameter in _parameters(module) if id(parameter) in stand_ins]
    for layer, key, parameter in places:
        layer._parameters[key] = stand_ins[id(parameter)]
    try:
        yield
    finally:
        for layer, key, parameter in places:
            layer._parameters[key] = parameter


def _parameters(module: nn.Module) -> list[tuple[nn.Module, str, nn.Parameter | None]]:
    """A tied one comes once for each of its places."""
    return [(layer, key, parameter) for layer in module.modules() for key, parameter in layer._parameters.items()]
