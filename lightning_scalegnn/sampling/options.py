"""From the DataModule's options to each stage's sampler. An option that cannot work is refused by name."""

import numbers
import operator
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, Protocol, SupportsIndex, TypeAlias

import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_scalegnn.graph import AnyGraph, EdgeKey, Graph, Kind, TypedGraph, edge_sets, ends, known_type, node_sets
from lightning_scalegnn.sampling.links import PAIRS, SPLITS, Pairs, PairsKey, stage_pairs
from lightning_scalegnn.sampling.sample import EVERY_NODE
from lightning_scalegnn.sampling.schedule import EvaluationSchedule, FractionSchedule, Schedule, Split, TypedSchedule
from lightning_scalegnn.sampling.uniform import UniformSampler

_NODE_OPTIONS = ("train_fraction", "eval_batch_size", "rescale", "seeds_first")
_CHECKED_PAIRS = 10_000


BatchSize: TypeAlias = int | dict[str, int] | None


class Options(Protocol):
    """The DataModule's attributes, which the user may change between runs."""

    batch_size: BatchSize
    eval_batch_size: int | None
    edge_batch_size: int | None
    train_fraction: float | None
    rescale: bool
    seeds_first: bool
    neg_sampling: Literal["binary", "triplet"] | None
    neg_amount: int
    edge_label_type: str | tuple[str, str, str] | None
    seed: int


@dataclass(frozen=True)
class Samplers:
    graphs: Mapping[str, AnyGraph]  # by split
    options: Options

    def training(self, replicas: int) -> UniformSampler:
        graph, options = self.graphs["train"], self.options
        schedule = self._schedule(graph, options.batch_size, replicas)
        if options.train_fraction is not None:
            split = self._split("train", "train_fraction")
            schedule = FractionSchedule(**vars(schedule), split=split, fraction=options.train_fraction)
        sampler = UniformSampler(graph, schedule, self._seeds("train"), options.rescale, stage_pairs(graph, "train"))
        if options.edge_batch_size is None and options.neg_sampling is None:
            return sampler
        key, pairs = self._pairs_to_train_on(sampler.pairs)
        size = options.edge_batch_size
        by_pair = None if size is None else Schedule(pairs.graph.num_edges, size, options.seed, replicas)
        pairs = replace(pairs, mode=options.neg_sampling, amount=options.neg_amount)
        return replace(sampler, pairs={**sampler.pairs, key: pairs}, target=key, by_pair=by_pair)

    def evaluation(self, split: str) -> UniformSampler:
        graph, options = self.graphs[split], self.options
        whole = UniformSampler(graph, self._schedule(graph), self._seeds(split), pairs=stage_pairs(graph, split))
        if options.eval_batch_size is None or options.eval_batch_size >= graph.num_nodes:
            return whole
        schedule = Schedule(graph.num_nodes, options.eval_batch_size, options.seed)
        if (mask := self._untyped(split).attributes.get(f"{split}_mask")) is not None and mask.kind is Kind.NODE:
            schedule = EvaluationSchedule(**vars(schedule), split=self._split(split, "eval_batch_size"))
        rank_zero_info(
            f"The {split} metrics are approximate: they are taken on {schedule.steps:,} samples of about "
            f"{schedule.sample_size:,} nodes, where a node keeps about {schedule.sample_size / graph.num_nodes:.1%} "
            "of its neighbours. `eval_batch_size=None` is exact."
        )
        return replace(whole, by_node=schedule, rescale=options.rescale)

    def prediction(self) -> UniformSampler:
        graph, seeds = self.graphs["test"], EVERY_NODE if self.options.seeds_first else None
        return UniformSampler(graph, self._schedule(graph), seeds, pairs=stage_pairs(graph, "test"))

    def check(self, has_train_nodes: bool) -> None:
        """`has_train_nodes` says whether `input_train_nodes` was given."""
        graph, options = self.graphs["train"], self.options
        if len({isinstance(graph, TypedGraph) for graph in self.graphs.values()}) > 1:
            raise TypeError("The three graphs must all be `Data` or all be `HeteroData`.")
        given = [name for name in _NODE_OPTIONS if getattr(options, name) not in (None, False)]
        if given and isinstance(graph, TypedGraph):
            raise ValueError(f"`{given[0]}` works on a graph of one node type, but this one is typed. Leave it out.")
        if options.edge_batch_size is not None and (clash := {"train_fraction", "rescale"} & set(given)):
            raise ValueError(
                f"`{min(clash)}` is for samples drawn by node, and `edge_batch_size` draws by edge. Drop one."
            )
        if options.neg_sampling not in (None, "binary", "triplet"):
            raise ValueError(f"`neg_sampling` is {options.neg_sampling!r}, but must be 'binary', 'triplet' or `None`.")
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
        if options.edge_batch_size is not None or options.neg_sampling is not None:
            self._pairs_to_train_on(stage_pairs(graph, "train"))
        for split in SPLITS[1:]:
            if self.graphs[split] is not graph or stage_pairs(graph, split).keys() - stage_pairs(graph, None).keys():
                _warn_of_leaks(graph, split, stage_pairs(self.graphs[split], split))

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

    def _untyped(self, split: str) -> Graph:
        graph = self.graphs[split]
        assert isinstance(graph, Graph)
        return graph

    def _seeds(self, split: str) -> str | None:
        if not self.options.seeds_first:
            return None
        self._mask(split, "seeds_first=True")
        return f"{split}_mask"

    def _split(self, split: str, option: str) -> Split:
        graph = self._untyped(split)
        return Split(graph.slots_where(self._mask(split, option)).numpy(), graph.num_nodes)

    def _mask(self, split: str, option: str) -> torch.Tensor:
        graph, name = self._untyped(split), f"{split}_mask"
        if (mask := graph.node_mask(name)) is None:
            given = graph.tensor(name)
            found = "no such tensor" if given is None else f"one of dtype {given.dtype} and shape {list(given.shape)}"
            raise ValueError(
                f"`{option}` needs a flat boolean `{name}` of the nodes, but the graph has {found}. "
                f"Pass `input_{split}_nodes`."
            )
        return mask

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
        self._mask("train", "train_fraction")


def _warn_of_leaks(graph: AnyGraph, split: str, held_out: Mapping[PairsKey, Pairs]) -> None:
    """Looks up some positive pairs among the training edges of their type, and reversed in any type that leads back."""
    for (edge_type, name), pairs in held_out.items():
        entries = torch.arange(0 if name.startswith("neg_") else min(pairs.graph.num_edges, _CHECKED_PAIRS))
        if pairs.has_labels and (labels := pairs.graph.tensor("edge_label")) is not None and labels.ndim == 1:
            entries = entries[labels[pairs.graph.edge_rows(entries)] > 0]
        adjacency = pairs.graph.adjacency
        sources = adjacency.indices[entries].long()
        targets = torch.searchsorted(adjacency.indptr, entries, right=True) - 1
        for other, edges in edge_sets(graph).items():
            ways = [(sources, targets)] if other == edge_type else []
            if _leads_back(other, edge_type):
                ways.append((targets, sources))
            if len(entries) and any(_share_found(edges, *way) > 0.5 for way in ways):
                warnings.warn(
                    f"Most {split} pairs are among the training graph's edges{f' of type {other}' if other else ''}, "
                    "in one direction or the other, so they carry messages. For `RandomLinkSplit`, set `is_undirected` "
                    "or `rev_edge_types`.",
                    stacklevel=4,
                )


def _leads_back(other: EdgeKey, edge_type: EdgeKey) -> bool:
    return ends(other) == ends(edge_type)[::-1]


def _share_found(edges: Graph, sources: torch.Tensor, targets: torch.Tensor) -> float:
    if int(targets.max()) >= edges.num_nodes or int(sources.max()) >= edges.num_sources:
        return 0
    rows, where = targets.unique(return_inverse=True)
    block = edges.adjacency.take_rows(rows)
    keys = block.row_indices() * edges.num_sources + block.indices
    return float(torch.isin(where * edges.num_sources + sources, keys).float().mean())


def batch_size(value: BatchSize, least: int) -> BatchSize:
    if isinstance(value, Mapping):
        sizes = {key: whole_number("batch_size", size) for key, size in value.items()}
        return {key: at_least(f"batch_size[{key!r}]", size, 1) for key, size in sizes.items()}
    return None if value is None else at_least("batch_size", value, least)


def at_least(name: str, value: SupportsIndex, least: int) -> int:
    size = whole_number(name, value)
    if size >= least:
        return size
    if least == 1:
        raise ValueError(f"`{name}` is {size}, but must be 1 or more.")
    raise ValueError(
        f"`{name}` is {size}, but a sample needs at least 2 nodes to hold an edge. Pass the number of nodes in a "
        "sample, or `None` for the whole graph."
    )


def whole_number(name: str, value: SupportsIndex) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"`{name}` is {value!r}, but must be a whole number.") from None
