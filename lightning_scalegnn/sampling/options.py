"""From the DataModule's options to each stage's sampler. An option that cannot work is refused by name."""

import copy
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, Protocol

import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_scalegnn.graph import (
    AnyGraph,
    EdgeKey,
    Graph,
    Kind,
    NodeKey,
    TypedGraph,
    edge_sets,
    known_type,
    node_sets,
)
from lightning_scalegnn.sampling import listing, neighbour_options
from lightning_scalegnn.sampling.expansion import Neighbourhood
from lightning_scalegnn.sampling.leaks import LinkSplit
from lightning_scalegnn.sampling.links import PAIRS, SPLITS, Pairs, PairsKey, stage_pairs
from lightning_scalegnn.sampling.local_batch import EVERY_NODE
from lightning_scalegnn.sampling.neighbour_options import (
    WHOLE_GRAPH,
    FanOuts,
    NeighbourOptions,
    neighbourhood,
    node_inputs,
    split_type,
)
from lightning_scalegnn.sampling.neighbours import NeighbourSampler
from lightning_scalegnn.sampling.sample import Listing
from lightning_scalegnn.sampling.schedule import EvaluationSchedule, FractionSchedule, Schedule, Split, TypedSchedule
from lightning_scalegnn.sampling.seeds import Inputs, NodeInputs, PairInputs, SeedSchedule
from lightning_scalegnn.sampling.sizes import BatchSize
from lightning_scalegnn.sampling.uniform import UniformSampler

_OF_NEIGHBOURHOODS = ("disjoint", "time_attr", "weight_attr", "replace", "drop_last")
_OF_PAIRS = ("edge_batch_size", "neg_sampling", "edge_label_type")


class SamplerOptions(NeighbourOptions, Protocol):
    """The DataModule's attributes, which the user may change between runs."""

    batch_size: BatchSize
    eval_num_neighbors: FanOuts | Literal["all"] | None
    drop_last: bool
    eval_batch_size: int | None
    edge_batch_size: int | None
    train_fraction: float | None
    rescale: bool
    seeds_first: bool
    neg_sampling: Literal["binary", "triplet"] | None
    neg_amount: int
    edge_label_type: str | tuple[str, str, str] | None
    allow_known_pairs: bool
    seed: int
    _nodes: Mapping[str, object]  # `input_train_nodes` and its kin, by split
    _times: Mapping[str, object]


@dataclass(frozen=True)
class Samplers:
    graphs: Mapping[str, AnyGraph]  # by split
    options: SamplerOptions

    def training(self, replicas: int) -> UniformSampler | NeighbourSampler:
        graph, options = self.graphs["train"], self.options
        if options.num_neighbors is not None:
            neighbourhoods = self._neighbourhoods("train", "num_neighbors")
            if len(neighbourhoods.inputs) == 0:
                raise ValueError(
                    "The graph has no `train_mask`, and all its nodes are for validation or test. Pass the nodes to "
                    "train on as `input_train_nodes`."
                )
            neighbourhoods = neighbourhoods.among(replicas)
            if neighbourhoods.schedule.steps == 0:
                raise ValueError(
                    f"`drop_last=True` leaves nothing to train on: {len(neighbourhoods.inputs)} seeds do not fill "
                    f"{replicas} batch(es) of {neighbourhoods.schedule.batch_size}. Drop it, or make a batch smaller."
                )
            return neighbourhoods
        schedule = self._schedule(graph, options.batch_size, replicas)
        if options.train_fraction is not None:
            schedule = self._fraction_schedule(schedule, options.train_fraction)
        sampler = UniformSampler(graph, schedule, self._seeds("train"), options.rescale, stage_pairs(graph, "train"))
        if options.edge_batch_size is None and options.neg_sampling is None:
            return sampler
        key, pairs = self._pairs_to_train_on(sampler.pairs)
        size = options.edge_batch_size
        by_pair = None if size is None else Schedule(pairs.graph.num_edges, size, options.seed, replicas)
        pairs = replace(pairs, mode=options.neg_sampling, amount=options.neg_amount)
        return replace(sampler, pairs={**sampler.pairs, key: pairs}, target=key, by_pair=by_pair)

    def like_training(self, replicas: int) -> UniformSampler | NeighbourSampler:
        """Has the shape of training's batches, even in a graph that has nothing to train on."""
        if self.options.num_neighbors is not None:
            return self._neighbourhoods("train", "num_neighbors").among(replicas)
        return self.with_options(seeds_first=False).training(replicas)

    def with_options(self, **changes: object) -> "Samplers":
        options = copy.copy(self.options)
        vars(options).update(changes)
        return replace(self, options=options)

    def is_chosen(self, split: str) -> bool:
        """Whether the options settle what this split is evaluated on."""
        options = self.options
        has_size = options.eval_batch_size is not None and split != "pred"
        return has_size or options.eval_num_neighbors is not None or self._evaluates_by is not None

    def evaluation(self, split: str) -> UniformSampler | NeighbourSampler:
        """As the options alone have it. See `Evaluation` for what they leave open."""
        graph, options = self.graphs[split], self.options
        if option := self._evaluates_by:
            return self._neighbourhoods(split, option)
        whole = UniformSampler(graph, self._schedule(graph), pairs=stage_pairs(graph, split))
        if options.num_neighbors is not None:
            return replace(whole, listing=self._listing(split))
        whole = replace(whole, seeds=self._seeds(split))
        if options.eval_batch_size is None or options.eval_batch_size >= graph.num_nodes:
            return whole
        schedule = self._schedule(graph, options.eval_batch_size)
        if self._masked_types(split):
            own = self._split(split, "eval_batch_size")
            schedule = EvaluationSchedule(graph.num_nodes, options.eval_batch_size, options.seed, split=own)
        rank_zero_info(
            f"The {split} metrics are approximate: they are taken on {schedule.steps:,} samples of about "
            f"{schedule.sample_size:,} nodes, where a node keeps about {schedule.sample_size / graph.num_nodes:.1%} "
            "of its neighbours."
        )
        return replace(whole, by_node=schedule, rescale=options.rescale)

    def prediction(self) -> UniformSampler | NeighbourSampler:
        graph, options = self.graphs["test"], self.options
        if option := self._evaluates_by:
            return self._neighbourhoods("pred", option)
        whole = UniformSampler(graph, self._schedule(graph), pairs=stage_pairs(graph, "test"))
        if options._nodes["pred"] is not None or options.num_neighbors is not None:
            return replace(whole, listing=self._listing("pred"))
        return replace(whole, seeds=EVERY_NODE if options.seeds_first else None)

    @property
    def _evaluates_by(self) -> str | None:
        """The option that has evaluation's fan-outs, unless that is on the whole graph."""
        options = self.options
        if self._takes_whole_graph:
            return None
        if options.eval_num_neighbors is not None:
            return "eval_num_neighbors"
        is_sampled = options.disjoint or options.time_attr is not None or options.eval_batch_size is not None
        return "num_neighbors" if options.num_neighbors is not None and is_sampled else None

    @property
    def _takes_whole_graph(self) -> bool:
        """It raises if another option says otherwise."""
        options = self.options
        if not (isinstance(options.eval_num_neighbors, str) and options.eval_num_neighbors == WHOLE_GRAPH):
            return False
        for name in ("time_attr", "disjoint", "eval_batch_size"):
            if getattr(options, name):
                raise ValueError(
                    f"`eval_num_neighbors={WHOLE_GRAPH!r}` evaluates on the whole graph, but `{name}` needs samples. "
                    "Drop one."
                )
        return True

    def _is_of_pairs(self, split: str) -> bool:
        """Whether this split's neighbourhoods start at pairs."""
        options, graph = self.options, self.graphs["train"]
        if options._nodes[split] is not None:
            return False
        if any(getattr(options, name) for name in _OF_PAIRS):
            return True
        has_pairs = any(name == PAIRS for _, name in stage_pairs(graph, "train"))
        return has_pairs and options._nodes["train"] is None and not split_type(graph, "train")

    def _neighbourhoods(self, split: str, option: str) -> NeighbourSampler:
        options, graph = self.options, self.graphs["test" if split == "pred" else split]
        shape = neighbourhood(graph, option, options)
        inputs: Inputs = (
            self._pair_inputs(split, shape) if self._is_of_pairs(split) else self._node_inputs(split, shape)
        )
        size = (isinstance(inputs, PairInputs) and options.edge_batch_size) or options.batch_size
        size = (split != "train" and options.eval_batch_size) or size
        if isinstance(size, Mapping):
            wanted = "batch_size" if split == "train" else "eval_batch_size"
            raise ValueError(f"`batch_size` is {size}, but `{option}` needs a number of seeds. Pass one as `{wanted}`.")
        trains = split == "train"
        schedule = SeedSchedule(
            len(inputs), size, options.seed, shuffles=trains, drops_last=trains and options.drop_last
        )
        return NeighbourSampler(graph, schedule, inputs, shape)

    def _node_inputs(self, split: str, shape: Neighbourhood | None) -> NodeInputs:
        options, graph, default = self.options, self.graphs["test" if split == "pred" else split], None
        if split == "train" and isinstance(graph, Graph):
            default = NodeInputs(graph, None, None)
        elif split == "train" and options._nodes["pred"] is not None:  # A graph to predict on needs no split.
            default = NodeInputs(graph, self._node_inputs("pred", None).node_type, None)
        elif split == "pred" and options._nodes[split] is None:
            is_typed = isinstance(graph, TypedGraph)
            default = NodeInputs(graph, self._node_inputs("train", shape).node_type if is_typed else None, None)
        return node_inputs(graph, split, options._nodes[split], options._times[split], shape, default)

    def _pair_inputs(self, split: str, shape: Neighbourhood) -> PairInputs:
        options, split = self.options, "test" if split == "pred" else split
        graph, (key, pairs) = self.graphs[split], self._pairs_to_train_on(stage_pairs(self.graphs["train"], "train"))
        if split == "train":
            pairs = replace(pairs, mode=options.neg_sampling, amount=options.neg_amount)
        elif (held_out := stage_pairs(graph, split).get(key)) is not None and held_out.graph.num_edges:
            pairs = held_out
        else:
            raise ValueError(f"The graph has no {split} pairs to start from. Give it a `{split}_edge_label_index`.")
        return neighbour_options.pair_inputs(graph, split, key[0], pairs, shape, hides_own_edges=True)

    def _listing(self, split: str) -> Listing:
        options, stage = self.options, "test" if split == "pred" else split
        graph, pairs = self.graphs[stage], stage_pairs(self.graphs[stage], stage)
        num_hops = 0 if options.num_neighbors is None else neighbourhood(graph, "num_neighbors", options).num_hops
        if not self._is_of_pairs(split):
            return listing.of_nodes(self._node_inputs(split, None), num_hops)
        key, _ = self._pairs_to_train_on(stage_pairs(self.graphs["train"], "train"))
        return listing.of_pairs(graph, key[0], pairs.get(key), num_hops)

    def _check_neighbourhoods(self) -> None:
        options = self.options
        for split, times in options._times.items():
            if times is not None and options.time_attr is None:
                raise ValueError(f"`input_{split}_time` needs a `time_attr`, which names the graph's times. Pass one.")
            if times is not None and self._is_of_pairs(split):
                raise ValueError(
                    f"`input_{split}_time` is for nodes, but the seeds are pairs. Give them an `edge_label_time`."
                )
        of_pairs = [name for name in _OF_PAIRS if getattr(options, name)]
        if of_pairs and options.num_neighbors is not None and options._nodes["train"] is not None:
            raise ValueError(
                f"`{of_pairs[0]}` starts neighbourhoods at pairs, and `input_train_nodes` at nodes. Drop one."
            )
        if options.num_neighbors is None:
            given = [name for name in _OF_NEIGHBOURHOODS if getattr(options, name)]
            given += ["temporal_strategy"] * (options.temporal_strategy != "uniform")
            if neighbour_options.subgraph_type(options.subgraph_type) != "directional":
                given.append("subgraph_type")
            if given:
                raise ValueError(f"`{given[0]}` applies to neighbourhoods, so it needs `num_neighbors`. Pass that.")
        elif given := [name for name in ("rescale", "train_fraction") if getattr(options, name)]:
            raise ValueError(
                f"`{given[0]}` is for uniform samples, and `num_neighbors` draws neighbourhoods. Drop one."
            )
        elif isinstance((sampler := self._neighbourhoods("train", "num_neighbors")).inputs, PairInputs):
            for split in SPLITS[1:] if options.time_attr is not None else ():
                if (sampler.inputs.edge_type, PAIRS) in stage_pairs(self.graphs[split], split):
                    self._pair_inputs(split, sampler.shape)  # It checks their times.
        if isinstance(options.eval_num_neighbors, str) and not self._takes_whole_graph:
            raise ValueError(
                f"`eval_num_neighbors` is {options.eval_num_neighbors!r}, but must list a whole number for each hop, "
                f"such as [15, 10], or be {WHOLE_GRAPH!r} for the whole graph."
            )
        if self._evaluates_by == "eval_num_neighbors":
            neighbourhood(self.graphs["test"], "eval_num_neighbors", options)
        if options._nodes["pred"] is not None or options._times["pred"] is not None:
            self.prediction()
        for split in SPLITS[1:] if options.num_neighbors is not None or self._evaluates_by else ():
            if options._nodes[split] is not None or options._times[split] is not None:
                self.evaluation(split)

    def check(self) -> None:
        graph, options = self.graphs["train"], self.options
        has_train_nodes = options._nodes["train"] is not None
        if len({isinstance(graph, TypedGraph) for graph in self.graphs.values()}) > 1:
            raise TypeError("The three graphs must all be `Data` or all be `HeteroData`.")
        given = [name for name in ("train_fraction", "rescale") if getattr(options, name) not in (None, False)]
        if options.rescale and isinstance(graph, TypedGraph):
            raise ValueError("`rescale` works on a graph of one node type, but this one is typed. Leave it out.")
        if options.edge_batch_size is not None and given:
            raise ValueError(
                f"`{min(given)}` is for samples drawn by node, and `edge_batch_size` draws by edge. Drop one."
            )
        if options.neg_sampling not in (None, "binary", "triplet"):
            raise ValueError(f"`neg_sampling` is {options.neg_sampling!r}, but must be 'binary', 'triplet' or `None`.")
        self._check_neighbourhoods()
        if options.train_fraction is not None:
            self._check_fraction()
        if isinstance(graph, Graph) and (mask := graph.tensor("train_mask")) is not None and not mask.any():
            message = (
                "The graph has no training nodes: `train_mask` selects none. Pass `input_train_nodes`, or delete "
                "the mask if the module does not use it."
            )
            if has_train_nodes or options.seeds_first or options.train_fraction is not None:
                raise ValueError(message)
            rank_zero_warn(message, stacklevel=6)
        self._schedule(graph, options.batch_size)  # It refuses unknown types.
        self._check_pairs()

    def _check_pairs(self) -> None:
        options = self.options
        trained_edges: tuple[EdgeKey, ...] = ()
        if options.edge_batch_size or options.neg_sampling or (options.edge_label_type and options.num_neighbors):
            listed = stage_pairs(self.graphs["train"], "train")
            key, _ = self._pairs_to_train_on(listed)
            trained_edges = () if key in listed else (key[0],)
        if not options.allow_known_pairs:
            LinkSplit(self.graphs, options.time_attr, trained_edges).refuse_leaks()

    def _schedule(self, graph: AnyGraph, size: BatchSize = None, replicas: int = 1) -> Schedule:
        sizes = None
        if isinstance(size, Mapping):
            sizes = {known_type("batch_size", name, node_sets(graph)): count for name, count in size.items()}
            size = None
        # A graph without types has its own keys for the permutations, on which resumed runs depend.
        if isinstance(graph, Graph):
            return Schedule(graph.num_nodes, size, self.options.seed, replicas)
        counts = {node_type: nodes.num_nodes for node_type, nodes in node_sets(graph).items()}
        return TypedSchedule(graph.num_nodes, size, self.options.seed, replicas, counts=counts, sizes=sizes)

    def _pairs_to_train_on(self, own: Mapping[PairsKey, Pairs]) -> tuple[PairsKey, Pairs]:
        """The graph's `edge_label_index`, or else the edges themselves."""
        edges, named = edge_sets(self.graphs["train"]), self.options.edge_label_type
        keys = [key for split in SPLITS for key in stage_pairs(self.graphs[split], split)]
        labelled = {edge_type for edge_type, name in keys if name == PAIRS}
        edge_types = [known_type("edge_label_type", named, edges)] if named is not None else list(labelled or edges)
        if len(edge_types) != 1:
            raise ValueError(
                f"Set `edge_label_type` to the edge type that is to be predicted, one of {sorted(edge_types, key=str)}."
            )
        pairs = own.get((edge_types[0], PAIRS)) or Pairs(edges[edge_types[0]])
        if pairs.graph.num_edges == 0:
            raise ValueError("The graph has no pairs to train on. Give it edges, or an `edge_label_index`.")
        if self.options.neg_sampling and pairs.has_labels and not pairs.graph.attributes["edge_label"].value.all():
            raise ValueError(
                "`neg_sampling` draws negatives for positive pairs, but some of `edge_label` is 0. Drop those pairs: "
                "for `RandomLinkSplit`, pass `add_negative_train_samples=False`."
            )
        return (edge_types[0], PAIRS), pairs

    def _fraction_schedule(self, schedule: Schedule, fraction: float) -> Schedule:
        size, sizes, split = schedule.batch_size, None, self._split("train", "train_fraction")
        if isinstance(schedule, TypedSchedule) and schedule.sizes is not None:
            sizes = {key: min(count, schedule.sizes.get(key, count)) for key, count in schedule.counts.items()}
            size = sum(sizes.values())
        assert size is not None
        return FractionSchedule(
            schedule.num_nodes,
            seed=schedule.seed,
            replicas=schedule.replicas,
            batch_size=size,
            split=split,
            fraction=fraction,
            sizes=sizes,
        )

    def _seeds(self, split: str) -> str | None:
        if not self.options.seeds_first:
            return None
        self._masks(split, "seeds_first=True")
        return f"{split}_mask"

    def _split(self, split: str, option: str) -> Split:
        graphs, masks = node_sets(self.graphs[split]), self._masks(split, option)
        if len(masks) > 1:
            raise ValueError(f"`{option}` needs one type with a `{split}_mask`, but {list(masks)} each have one.")
        [(node_type, mask)] = masks.items()
        counts = {key: nodes.num_nodes for key, nodes in graphs.items()}
        return Split(graphs[node_type].slots_where(mask).numpy(), node_type, counts)

    def _masked_types(self, split: str) -> list[NodeKey]:
        kinds = {key: nodes.attributes.get(f"{split}_mask") for key, nodes in node_sets(self.graphs[split]).items()}
        return [key for key, mask in kinds.items() if mask is not None and mask.kind is Kind.NODE]

    def _masks(self, split: str, option: str) -> dict[NodeKey, torch.Tensor]:
        graphs, name, masks = node_sets(self.graphs[split]), f"{split}_mask", {}
        for node_type in self._masked_types(split) or list(graphs)[:1]:
            if (mask := graphs[node_type].node_mask(name)) is None:
                given = graphs[node_type].tensor(name)
                found = (
                    "no such tensor" if given is None else f"one of dtype {given.dtype} and shape {list(given.shape)}"
                )
                raise ValueError(
                    f"`{option}` needs a flat boolean `{name}` of the nodes, but the graph has {found}. "
                    f"Pass `input_{split}_nodes`."
                )
            masks[node_type] = mask
        return masks

    def _check_fraction(self) -> None:
        fraction = self.options.train_fraction
        if isinstance(fraction, bool) or not isinstance(fraction, numbers.Real) or not 0 < float(fraction) <= 1:
            raise ValueError(
                f"`train_fraction` is {fraction!r}, but must be a share above 0 and at most 1, or `None` for uniform "
                "samples."
            )
        if self.options.batch_size is None:
            raise ValueError("`train_fraction` is a share of each sample, so it needs a `batch_size`. Pass one.")
        if self.options.rescale:
            raise ValueError(
                "`rescale=True` assumes that all nodes are equally likely to be sampled, and with `train_fraction` "
                "they are not. Drop one of the two."
            )
        self._split("train", "train_fraction")
