"""Refuses what a module keeps in the graph's order under other strategies, whose batches number their rows anew too."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from lightning_scalegnn.batch.marks import MARKS
from lightning_scalegnn.batch.nodes import NodeLayout
from lightning_scalegnn.batch.ordinary import Batch, store_of
from lightning_scalegnn.batch.provenance import Provenance
from lightning_scalegnn.comm import Grid, GridShape, World
from lightning_scalegnn.graph import Kind, NodeKey, ends, stores
from lightning_scalegnn.sampling import LocalBatch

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


def follow_next_step(trainer: Trainer, batch: Batch, local: LocalBatch) -> None:
    """Call it before the Trainer gets `batch`. Later steps cost nothing."""
    if not all(nodes.partition.is_in_id_order for nodes in local.nodes.values()):
        name = _CONTEXTS[trainer.state.stage.value]
        vars(trainer.precision_plugin)[name] = _FollowedStep(trainer, name, batch, local)


class _FollowedStep:
    """Stands in for the plugin's context `name`, once."""

    def __init__(self, trainer: Trainer, name: str, batch: Data | HeteroData, local: LocalBatch) -> None:
        self._plugin, self._name = trainer.precision_plugin, name
        self._batch, self._local = batch, local
        self._rows = _layouts(batch, local)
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
