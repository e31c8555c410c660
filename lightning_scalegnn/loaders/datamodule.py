"""Samples of one graph for training, and for everything else the whole graph or samples like them."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeAlias

import lightning.pytorch
import pytorch_lightning
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import nn
from torch_geometric.data import Data, Dataset, HeteroData

from lightning_scalegnn import schema
from lightning_scalegnn.graph import AnyGraph, node_sets
from lightning_scalegnn.graph.changes import Changes
from lightning_scalegnn.graph.fingerprint import fingerprint
from lightning_scalegnn.graph.oddities import warn_of_oddities
from lightning_scalegnn.graph.splits import add_masks
from lightning_scalegnn.graph.walks import Walks
from lightning_scalegnn.io.local_copy import local_copy
from lightning_scalegnn.io.opening import open_graph, store_path
from lightning_scalegnn.layers.lookout import Lookout
from lightning_scalegnn.loaders import following
from lightning_scalegnn.loaders.loader import Loader, checked_transform
from lightning_scalegnn.sampling import WalkSampler, sizes
from lightning_scalegnn.sampling.evaluation import Evaluation
from lightning_scalegnn.sampling.links import SPLITS
from lightning_scalegnn.sampling.neighbour_options import FanOuts
from lightning_scalegnn.sampling.options import Samplers
from lightning_scalegnn.sampling.sizes import at_least, whole_number

_Source: TypeAlias = str | Path | Data | HeteroData | Dataset
_UNSEEN = (
    "This loader was made outside a Trainer's run, so it cannot see the model, and serves the whole graph. That suits "
    "a mean, a maximum, a softmax and GCN's normalisation, but not a plain sum over neighbours."
)


class ScaleGNNDataModule(lightning.pytorch.LightningDataModule, pytorch_lightning.LightningDataModule):  # type: ignore[misc]
    """Serves a graph to any strategy: as sharded batches to `"scalegnn"`, and as ordinary ones to the others.

    A batch is a PyG `Data` or `HeteroData` with the graph's attributes and `n_id`. Validation, test and prediction get
    the whole graph in one batch, unless an option says otherwise, or the model sums over neighbours and was trained on
    samples. They then get samples like training's.

    Args:
        data: A `Data` or `HeteroData`, a PyG or OGB dataset of one graph, or the path of a store, an OGB folder, a
            `.npz` file or a saved graph. Or three of these, for training, validation and test. It is never changed.
        batch_size: Nodes in a sample, in all or by type. `None` trains on the whole graph, one step an epoch.
            With `num_neighbors` it counts the seeds.
        num_neighbors: Train on neighbourhoods, as `NeighborLoader` draws them: so many neighbours in each hop, or
            -1 for all. In a typed graph it may be a dict by edge type.
        eval_num_neighbors: Validate, test and predict on such neighbourhoods, or with `"all"` on the whole graph.
            By default the model and its training decide.
        shared_neighbors: Let nodes prefer the same neighbours, so that a batch is smaller.
        disjoint: Give each seed a subgraph of its own.
        time_attr: The name of the nodes' or edges' times. `time` and `edge_time` stand for each other. No neighbour
            or edge is later than its seed, and no pair samples its own edge.
        temporal_strategy: `"last"` takes the latest neighbours.
        weight_attr: The name of the edges' weights, in proportion to which neighbours are drawn.
        replace: Draw neighbours with replacement.
        subgraph_type: `"bidirectional"` adds the reverses of the edges that were drawn, and `"induced"` takes all
            edges between the nodes that were.
        drop_last: Leave out the last step of an epoch on neighbourhoods, unless its batches are full.
        transform: Applied to each batch of every stage, as by PyG's loaders.
        train_fraction: The share of each sample that is drawn from the training nodes. By default all nodes are alike.
        eval_batch_size: Validate and test on samples of about this many nodes, which is approximate. With
            neighbourhoods it counts their seeds.
        rescale: Make each sum over a sample's neighbours an unbiased estimate of the whole graph's.
        seeds_first: Put the split's nodes first and set `batch.batch_size`, as `NeighborLoader` does.
        edge_batch_size: Draw each training sample by edge: this many pairs to predict, with their ends.
        neg_sampling: Give each training pair negatives, as `LinkNeighborLoader` does.
        neg_amount: How many.
        edge_label_type: The edge type that these three options apply to, where the graph does not tell.
        allow_known_pairs: Accept validation and test pairs that are also edges or training pairs, as repeated
            purchases are. By default such a split is refused as a leak.
        walks: Train on random walks instead, which start at `batch_size` nodes a step.
        stage_dir: A folder on each host's own disk, to which a store is copied before the first step.
        seed: Fixes the samples.
        input_train_nodes: A mask or list of node ids that becomes `train_mask`. By default the graph's own.
        input_val_nodes: The same for `val_mask`.
        input_test_nodes: The same for `test_mask`.
        input_pred_nodes: The nodes to predict, which come first in a batch. By default all.
        input_train_time: With `time_attr`, a date or an integer for each of those training nodes. By default their own.
        input_val_time: The same for validation.
        input_test_time: The same for test.
        input_pred_time: The same for prediction.
    """

    def __init__(
        self,
        data: _Source | tuple[_Source, _Source, _Source],
        batch_size: int | dict[str, int] | None = None,
        *,
        num_neighbors: list[int] | dict[str | tuple[str, str, str], list[int]] | None = None,
        eval_num_neighbors: list[int] | dict[str | tuple[str, str, str], list[int]] | Literal["all"] | None = None,
        shared_neighbors: bool = True,
        disjoint: bool = False,
        time_attr: str | None = None,
        temporal_strategy: Literal["uniform", "last"] = "uniform",
        weight_attr: str | None = None,
        replace: bool = False,
        subgraph_type: Literal["directional", "bidirectional", "induced"] = "directional",
        drop_last: bool = False,
        transform: Callable[[Any], Any] | None = None,
        train_fraction: float | None = None,
        eval_batch_size: int | None = None,
        rescale: bool = False,
        seeds_first: bool = False,
        edge_batch_size: int | None = None,
        neg_sampling: Literal["binary", "triplet"] | None = None,
        neg_amount: int = 1,
        edge_label_type: str | tuple[str, str, str] | None = None,
        allow_known_pairs: bool = False,
        walks: Walks | None = None,
        stage_dir: str | Path | None = None,
        seed: int = 0,
        input_train_nodes: Any = None,
        input_val_nodes: Any = None,
        input_test_nodes: Any = None,
        input_pred_nodes: Any = None,
        input_train_time: Any = None,
        input_val_time: Any = None,
        input_test_time: Any = None,
        input_pred_time: Any = None,
    ) -> None:
        super().__init__()
        self.batch_size = sizes.batch_size(batch_size, 2 if walks is None and num_neighbors is None else 1)
        least = 2 if num_neighbors is None and eval_num_neighbors is None else 1
        self.eval_batch_size = None if eval_batch_size is None else at_least("eval_batch_size", eval_batch_size, least)
        self.num_neighbors: FanOuts | None = num_neighbors
        self.eval_num_neighbors: FanOuts | Literal["all"] | None = eval_num_neighbors
        self.shared_neighbors, self.disjoint, self.weight_attr = shared_neighbors, disjoint, weight_attr
        self.time_attr, self.temporal_strategy = time_attr, temporal_strategy
        self.replace = replace
        self.subgraph_type = subgraph_type
        self.drop_last = drop_last
        self.transform = checked_transform(transform)
        self._times: Mapping[str, object] = {
            "train": input_train_time,
            "val": input_val_time,
            "test": input_test_time,
            "pred": input_pred_time,
        }
        self.seed = whole_number("seed", seed)
        self.edge_batch_size = None if edge_batch_size is None else at_least("edge_batch_size", edge_batch_size, 1)
        self.neg_sampling, self.neg_amount = neg_sampling, at_least("neg_amount", neg_amount, 1)
        self.train_fraction, self.rescale, self.seeds_first = train_fraction, rescale, seeds_first
        self.edge_label_type, self.walks = edge_label_type, walks
        self.allow_known_pairs = allow_known_pairs
        nodes = dict(zip(SPLITS, (input_train_nodes, input_val_nodes, input_test_nodes), strict=True))
        if isinstance(data, tuple | list) and len(data) == len(SPLITS):
            sources = dict(zip(SPLITS, data, strict=True))
            self._graphs = {split: open_graph(source, nodes) for split, source in sources.items()}
        else:
            sources = {"train": data}
            self._graphs = dict.fromkeys(SPLITS, open_graph(data, nodes))
        given = {split: own for split, own in sources.items() if isinstance(own, Data | HeteroData)}
        self._changes = {split: Changes(data, self._graphs[split]) for split, data in given.items()}
        self._graph, self._stage_dir = self._graphs["train"], stage_dir
        self._schema = schema.of_graph(self._graph)  # as it is stored, before it is matched to a module's
        self._nodes: Mapping[str, object] = nodes | {"pred": input_pred_nodes}
        if stage_dir is not None and not all(map(store_path, self._graphs.values())):
            raise ValueError("`stage_dir` copies a store, but `data` is none. Write one with `scalegnn convert`.")
        Samplers(self._graphs, self).check()
        warn_of_oddities(self._graphs.values())
        self._walker = None if walks is None else self._walks(walks)

    def train_dataloader(self) -> Loader:
        return self._training_loader(self.trainer)

    def val_dataloader(self) -> Loader:
        return self._evaluation_loader("val", self.trainer)

    def test_dataloader(self) -> Loader:
        return self._evaluation_loader("test", self.trainer)

    def predict_dataloader(self) -> Loader:
        return self._evaluation_loader("pred", self.trainer)

    def state_dict(self) -> dict[str, object]:
        trained = schema.of_module(self._module) or schema.of_graph(self._graph)
        return schema.saved(trained) | following.entry_of(self._module)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._module is not None:
            schema.remember(self._module, schema.loaded(state_dict))
            following.restore(self._module, state_dict)

    def _training_loader(self, trainer: following.Trainer | None) -> Loader:
        samplers = self._samplers
        rank = 0 if trainer is None else trainer.global_rank
        world_size = 1 if trainer is None else trainer.strategy.world_size
        sampler = samplers.training(world_size) if self._walker is None else self._walker.among(world_size)
        loader = Loader(sampler, rank, repeats=bool(getattr(trainer, "overfit_batches", 0)))
        loader.changes = list(self._changes.values())
        loader.transform = self.transform
        if trainer is None or not following.is_running(trainer):
            loader.for_trainer = self._training_loader
        elif trainer.state.fn == "fit":
            following.start_training(trainer, sampler)
        return loader

    def _evaluation_loader(self, split: str, trainer: following.Trainer | None) -> Loader:
        samplers, module = self._samplers, getattr(trainer, "lightning_module", None)
        training = None if module is None else following.recorded(trainer)
        if training is None:
            replicas = 1 if trainer is None else following.replicas_of(trainer)
            training = following.expected(self._walker or samplers.like_training(replicas), module)
        evaluation = Evaluation(samplers, training, split)
        choice = evaluation.choice()
        loader = Loader(choice.sampler, repeats=True)
        loader.changes = list(self._changes.values())
        loader.transform = self.transform
        loader.follows = None if samplers.is_chosen(split) else training
        if following.is_running(trainer):
            loader.before_pass = following.start_evaluation(trainer, evaluation, choice.is_whole)
        else:
            loader.for_trainer = partial(self._evaluation_loader, split)
        if module is None and choice.is_whole and evaluation.would_mind_sums():
            loader.doubt = f"{_UNSEEN} {evaluation.remedies()}"
            loader.lookout = Lookout(partial(following.refusal_outside_a_run, evaluation))
        elif choice.news is not None:
            rank_zero_info(choice.news)
        return loader

    @property
    def _module(self) -> nn.Module | None:
        return getattr(self.trainer, "lightning_module", None)

    @property
    def _samplers(self) -> Samplers:
        self._load()
        return Samplers(self._graphs, self)

    def _load(self, is_compared: bool = False) -> None:
        """The slow part of opening the graph, which the strategy does while the weights travel."""
        self._follow_changes()
        graphs = dict.fromkeys(self._graphs.values())
        if self._stage_dir is not None:
            paths = {graph: local_copy(path, self._stage_dir) for graph in graphs if (path := store_path(graph))}
            nodes = {split: self._nodes[split] for split in SPLITS}
            copies = {graph: open_graph(path, nodes) for graph, path in paths.items()}
            self._stage_dir = None
            self._replace(copies)
        self._match_module()
        if getattr(self._module, "reads_masks", False):
            for graph in self._graphs.values():
                add_masks(graph)
        for graph in self._graphs.values() if is_compared else ():
            fingerprint(graph)

    def _follow_changes(self) -> None:
        """Index a `Data` again if attributes were assigned to it or deleted, or its edges were written to."""
        for changes in self._changes.values():
            changes.read_edges()
        changed = {split: changes.data() for split, changes in self._changes.items() if changes.names()}
        if not changed:
            return
        nodes = {split: self._nodes[split] for split in SPLITS}
        opened = {self._graphs[split]: open_graph(data, nodes) for split, data in changed.items()}
        graphs = {split: opened.get(graph, graph) for split, graph in self._graphs.items()}
        Samplers(graphs, self).check()
        warn_of_oddities(opened.values())
        self._replace({graph: opened.get(graph, graph) for graph in self._graphs.values()})
        if "train" in changed:
            self._schema = schema.of_graph(self._graph)
        self._changes |= {split: Changes(data, self._graphs[split]) for split, data in changed.items()}

    def _match_module(self) -> None:
        """Serve the columns that the module was trained on, and refuse what would mean something else to it."""
        module, trained = self._module, schema.of_module(self._module)
        if module is None or self.trainer is None:
            return self._match(self._schema)
        if self.trainer.state.fn == "fit" and (trained is None or self.trainer.ckpt_path is None):
            return self._start_training(module, trained)
        self._match(trained or self._schema)
        for graph in dict.fromkeys(self._graphs.values()):
            schema.check_nodes(graph, trained or {}, module)
            schema.check_names(graph, trained or {}, ["edge_attr", "edge_weight"])
            schema.check_conversion(graph, trained or {})
            if self.trainer.state.fn != "predict":
                schema.check_names(graph, trained or {}, ["y"])
                schema.check_classes(graph, trained or {})
        if self.trainer.state.fn != "predict":
            schema.check_split(self._graph, trained or {}, "test" if self.trainer.state.fn == "test" else "val")

    def _start_training(self, module: nn.Module, trained: schema.Schema | None) -> None:
        """Weights from another graph are a starting point, whatever its columns were."""
        try:
            self._match(self._schema | {key: own for key, own in (trained or {}).items() if own.columns})
        except ValueError as error:
            self._match(self._schema)
            rank_zero_warn(f"{error} This run goes on with the graph's own columns.")
        for graph in dict.fromkeys(self._graphs.values()):
            schema.check_conversion(graph, self._schema)
        schema.remember(module, schema.of_graph(self._graph))
        has_gaps = any(nodes.has_gaps and nodes.columns for nodes in node_sets(self._graph).values())
        if has_gaps and not getattr(module, "fills_gaps", False):
            rank_zero_warn("`x` has NaN for missing cells. Unless the module replaces those, they make its loss NaN.")

    def _match(self, wanted: schema.Schema) -> None:
        self._replace({graph: schema.matched(graph, wanted) for graph in dict.fromkeys(self._graphs.values())})

    def _replace(self, graphs: Mapping[AnyGraph, AnyGraph]) -> None:
        if any(new is not old for old, new in graphs.items()):
            self._graphs = {split: graphs[graph] for split, graph in self._graphs.items()}
            self._graph = self._graphs["train"]
            self._walker = None if self.walks is None else self._walks(self.walks)

    def _walks(self, walks: Walks) -> WalkSampler:
        if not isinstance(walks, Walks):
            raise TypeError(f"`walks` is {walks!r}, but must be a `lightning_scalegnn.Walks`.")
        others = ("num_neighbors", "train_fraction", "rescale", "edge_batch_size", "neg_sampling")
        given = [name for name in others if getattr(self, name)]
        if given or isinstance(self.batch_size, dict):
            name = given[0] if given else "batch_size"
            raise ValueError(f"`{name}` describes samples of the graph, but with `walks` training gets none. Drop it.")
        return WalkSampler.of(self._graph, walks, self.batch_size, self.seed)
