"""Refuses what a module keeps in the graph's order under other strategies, whose batches number their rows anew too."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.data import BaseData

from lightning_scalegnn.batch.marks import MARKS
from lightning_scalegnn.batch.nodes import NodeLayout
from lightning_scalegnn.batch.ordinary import Batch, store_of
from lightning_scalegnn.batch.provenance import Provenance
from lightning_scalegnn.comm import Grid, GridShape, World
from lightning_scalegnn.graph import Kind, NodeKey, ends, stores
from lightning_scalegnn.layers.watching.calls import flattened
from lightning_scalegnn.sampling import LocalBatch

T = TypeVar("T")
Trainer = Any  # of either Lightning package

# By stage, the context of the precision plugin that every strategy enters around a step.
_CONTEXTS = {
    "train": "train_step_context",
    "sanity_check": "val_step_context",
    "validate": "val_step_context",
    "test": "test_step_context",
    "predict": "predict_step_context",
}
_SCRATCH: WeakKeyDictionary[torch.nn.Module, set[str]] = WeakKeyDictionary()


class _Expected(NamedTuple):
    """A batch whose step is to be followed."""

    batch: Batch
    local: LocalBatch
    loader: object


class Follower:
    """Has some steps of one of a Trainer's loops followed. Its loader may be inside another, which may read ahead.

    Attributes:
        stage: The loop's stage and module, by which a loader counts its batches.
    """

    def __init__(self, trainer: Trainer, stage: str) -> None:
        self.stage = stage, id(trainer.lightning_module)
        self._trainer = trainer
        self._context = _CONTEXTS[stage]
        self._expected: list[_Expected] = []

    def fetch(self, draw: Callable[[], T]) -> T:
        """Meanwhile this package's loaders know that their batches are for the loop. A hook may read them too."""
        earlier = FETCHING.follower
        FETCHING.follower = self
        try:
            return draw()
        finally:
            FETCHING.follower = earlier

    def expect(self, batch: Batch, local: LocalBatch, loader: object) -> None:
        if not all(nodes.partition.is_in_id_order for nodes in local.nodes.values()):
            self._expected.append(_Expected(batch, local, loader))

    def forget(self) -> None:
        """After a pass, which may have ended before all that it read."""
        self._expected = []

    def before_step(self, fetched: object, loaders: Sequence[object]) -> None:
        """Follow the step if it gets an expected batch, or a copy of one. Others cost nothing.

        Args:
            loaders: Those that the loop reads itself, whose batch is due whatever a transform has made of it.
        """
        waiting = []
        for each in self._expected:
            form = _form_of(each.batch, fetched)
            if form is None and any(each.loader is loader for loader in loaders):
                form = each.batch
            if form is not None:
                step = _FollowedStep(self._trainer, self._context, each, form)
                vars(self._trainer.precision_plugin)[self._context] = step
            else:
                waiting.append(each)
        self._expected = waiting


class _Fetching(threading.local):
    """The follower of the loop that this thread is fetching for, if any."""

    follower: Follower | None = None


FETCHING = _Fetching()


def _form_of(batch: Any, fetched: object) -> Any:
    """The batch itself or a transform's copy of it, if that was fetched. The ids of its nodes show it."""
    items: list[Any] = flattened([fetched])
    for item in items:
        if type(item) is not type(batch) or not isinstance(item, BaseData) or _node_ids(item) != _node_ids(batch):
            continue
        if not isinstance(item, HeteroData) or set(item.edge_types) >= set(batch.edge_types):
            return item
    return None


def _node_ids(batch: BaseData) -> list[int]:
    return [id(store.get("n_id")) for store in batch.node_stores]


class _FollowedStep:
    """Stands in for the plugin's context `name`, once.

    Args:
        batch: The expected one, in the form in which the step gets it.
    """

    def __init__(self, trainer: Trainer, name: str, expected: _Expected, batch: Data | HeteroData) -> None:
        self._plugin, self._name = trainer.precision_plugin, name
        self._batch = batch
        self._local = expected.local
        self._rows = _layouts(expected.batch, expected.local)
        module = trainer.lightning_module
        owners = {"self": module, "datamodule": trainer.datamodule, "callbacks": trainer.callbacks}
        self._provenance = Provenance(owners, _SCRATCH.setdefault(module, set()))
        self._provenance.before_hooks(name, list(self._rows.values()))

    @contextmanager
    def __call__(self) -> Iterator[None]:
        del vars(self._plugin)[self._name]
        with ExitStack() as undo:
            undo.callback(self._provenance.close)
            if "torch._dynamo" in sys.modules:  # A compiled part would hide its calls.
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(getattr(self._plugin, self._name)())
            self._mark_batch()
            undo.enter_context(self._provenance.step(self._name, list(self._rows.values())))
            yield

    def _mark_batch(self) -> None:
        """As it is now, on its device. A sharded tensor would know all this from its layout."""
        for key, graph in stores(self._local.graph).items():
            sources, targets = (self._rows[node_type] for node_type in ends(key))
            kinds = {name: attribute.kind for name, attribute in graph.attributes.items()} | {"n_id": Kind.NODE}
            named = {"src_index": (sources,), "dst_pos_index": (targets,), "dst_neg_index": (targets,)}
            for name, value in store_of(self._batch, key).items():
                if not isinstance(value, Tensor):
                    continue
                if targets.is_sample and kinds.get(name) in (Kind.EDGE_INDEX, Kind.EDGE):
                    MARKS.sampled_edges[value] = 1 if name == "edge_index" else graph.attributes[name].dim
                if kinds.get(name) in (Kind.EDGE_INDEX, Kind.PAIRS) or name == "edge_label_index":
                    MARKS.positions[value] = sources, targets
                elif name in named:
                    MARKS.positions[value] = named[name]
                elif kinds.get(name) is Kind.NODE and type(value) is Tensor and value.shape[:1] == (targets.length,):
                    MARKS.gathered[value] = targets


def _layouts(batch: Data | HeteroData, local: LocalBatch) -> dict[NodeKey, NodeLayout]:
    grid = Grid(World(torch.device("cpu"), distributed=False), GridShape())
    layouts = {key: NodeLayout(nodes, grid, local.rescale, local.seeds) for key, nodes in local.nodes.items()}
    for key, rows in layouts.items():
        rows.siblings = list(layouts.values())
        if local.has_seeds(key):
            rows.num_seeds = store_of(batch, key).batch_size
    return layouts
