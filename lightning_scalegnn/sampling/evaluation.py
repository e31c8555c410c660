"""Chooses the graphs of validation, test and prediction: the whole one where that is like training's, else samples."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lightning_scalegnn.graph import AnyGraph, TypedGraph, edge_sets, ends, node_sets, stores
from lightning_scalegnn.graph.edgeless import without_edges
from lightning_scalegnn.graph.splits import mask_of, split_name
from lightning_scalegnn.sampling.like_training import PieceSchedule, SeedScorer
from lightning_scalegnn.sampling.links import PAIRS, PairsKey
from lightning_scalegnn.sampling.neighbour_options import WHOLE_GRAPH
from lightning_scalegnn.sampling.neighbours import NeighbourSampler
from lightning_scalegnn.sampling.options import Samplers
from lightning_scalegnn.sampling.schedule import Schedule, Split
from lightning_scalegnn.sampling.seeds import NodeInputs
from lightning_scalegnn.sampling.training import Training
from lightning_scalegnn.sampling.uniform import UniformSampler

_NODES_FOR_A_PAIR = 16  # in a sample, so that the pairs' ends add at most an eighth to training's size
_STAGES = {"val": "validates", "test": "tests", "pred": "predicts"}


class EvaluationChoice(NamedTuple):
    """`news` tells the user of a choice that they left open. `is_whole` is for such a choice too."""

    sampler: UniformSampler | NeighbourSampler
    news: str | None = None
    is_whole: bool = False


@dataclass(frozen=True)
class Evaluation:
    """Of one split, or of `"pred"`."""

    samplers: Samplers
    training: Training
    split: str

    def choice(self) -> EvaluationChoice:
        if self.samplers.is_chosen(self.split) or not self.training.is_sampled or not self._is_like_trained_graph():
            return EvaluationChoice(self._sampler(self.samplers))
        stage = f"ScaleGNN {_STAGES[self.split]} on"
        if (reason := self.training.why_not_whole()) is None:
            left_out = [key for key in self.training.unsampled_types() if key in edge_sets(self._graph)]
            graphs = {**self.samplers.graphs, self._graph_name: without_edges(self._graph, left_out)}
            edges = "edges" if left_out == [None] else ", ".join(map(str, left_out))
            without = f" without {edges}, which training never sampled" if left_out else ""
            sampler = self._sampler(replace(self.samplers, graphs=graphs))
            return EvaluationChoice(sampler, f"{stage} the whole graph{without}.", is_whole=True)
        if self.training.fan_outs:
            sampler = self._neighbourhoods(reason)
            batches = f"neighbourhoods with training's fan-outs, {self._fan_outs()}"
        else:
            sampler = self._uniform_samples(reason)
            batches = f"{sampler.schedule.steps:,} uniform samples of training's size"
        whole = f"`eval_num_neighbors={WHOLE_GRAPH!r}` takes the whole graph"
        return EvaluationChoice(sampler, f"{stage} {batches}, since {reason}. {whole}.")

    def would_mind_sums(self) -> bool:
        """Whether the whole graph would be wrong for a model that sums."""
        return not self.training.rescale and replace(self.training, culprit="").why_not_whole() is not None

    def remedies(self) -> str:
        """The end of an error about the whole graph."""
        if self.training.fan_outs:
            sampled = f"Pass `eval_num_neighbors={self._fan_outs()}` for batches like training's"
        else:
            kept = self._graph.num_edges / self._graph.num_nodes / max(self.training.pieces.values())
            fan_outs = [max(round(kept), 1)] * max(self.training.depth, 1)
            sampled = f"Pass `eval_num_neighbors={fan_outs}` for about as many neighbours as a sample leaves"
            if not (self.training.rescale or self.training.grows_with_batch or isinstance(self._graph, TypedGraph)):
                sampled += ", or train with `rescale=True`"
        return f"{sampled}. `eval_num_neighbors={WHOLE_GRAPH!r}` takes the whole graph all the same."

    @property
    def _graph_name(self) -> str:
        return "test" if self.split == "pred" else self.split

    @property
    def _graph(self) -> AnyGraph:
        return self.samplers.graphs[self._graph_name]

    def _is_like_trained_graph(self) -> bool:
        """Whether it has any of the types that training sampled."""
        return bool(stores(self._graph).keys() & {*self.training.fan_outs, *self.training.pieces})

    def _sampler(self, samplers: Samplers) -> UniformSampler | NeighbourSampler:
        return samplers.prediction() if self.split == "pred" else samplers.evaluation(self.split)

    def _with_options(self, **changes: object) -> Any:
        return self._sampler(self.samplers.with_options(**changes))

    def _fan_outs(self) -> object:
        """As the option takes them. Training never sampled an edge type that only this graph has."""
        trained = self.training.fan_outs
        none = (0,) * len(next(iter(trained.values())))
        by_type = {edge_type: list(trained.get(edge_type, none)) for edge_type in edge_sets(self._graph)}
        first = next(iter(by_type.values()))
        return first if all(hops == first for hops in by_type.values()) else by_type

    def _neighbourhoods(self, reason: str) -> NeighbourSampler:
        training = self.training
        changes = {"eval_num_neighbors": self._fan_outs(), "eval_batch_size": training.size}
        changes["weight_attr"] = training.weight_attr
        changes |= {"replace": training.replaces, "subgraph_type": training.subgraph_type}
        if training.pair_types:
            changes |= {"edge_batch_size": training.size, "edge_label_type": training.pair_types[0]}
        sampler: NeighbourSampler = self._with_options(**changes)
        if self.split == "pred":
            return self._in_one_batch(sampler, reason)
        if not isinstance(inputs := sampler.inputs, NodeInputs):
            return sampler
        mask = split_name(inputs.nodes.attributes, self.split)
        if mask is None or inputs.nodes.node_mask(mask) is None:
            return sampler
        return SeedScorer(sampler.graph, sampler.schedule, inputs, sampler.shape, inputs.node_type, mask)

    def _in_one_batch(self, sampler: NeighbourSampler, reason: str) -> NeighbourSampler:
        """Many seeds are each other's neighbours, and then have the first hop's fan-out in the later hops too."""
        are_hops_alike = all(len(used) <= 1 for used in self.training.used_fan_outs().values())
        suits_any_size = are_hops_alike and not (self.training.is_deeper_than_hops or self.training.grows_with_batch)
        suits_any_size &= self.training.subgraph_type == "directional"
        if not isinstance(sampler.inputs, NodeInputs) or not (sampler.schedule.steps == 1 or suits_any_size):
            raise self._cannot_predict(reason)
        return replace(sampler, schedule=replace(sampler.schedule, batch_size=None))

    def _cannot_predict(self, reason: str) -> ValueError:
        return ValueError(
            f"Prediction is one batch of the whole graph, which is unlike training's graphs here: {reason}. "
            f"{self.remedies()}"
        )

    def _uniform_samples(self, reason: str) -> UniformSampler:
        if self.split == "pred":
            raise self._cannot_predict(reason)
        training, seed = self.training, self.samplers.options.seed
        whole = replace(self._with_options(num_neighbors=None), rescale=training.rescale)
        split = self._split()
        target = self._pairs(whole) if training.pair_types or split is None else None
        if target is None:
            return replace(whole, by_node=self._schedule(training.pieces, split))
        by_node = self._schedule(training.node_pieces, None)
        count = whole.pairs[target].graph.num_edges
        size = training.size
        if size is None:
            sampled = [end for end in ends(target[0]) if end in by_node.pieces]
            room = [by_node.counts[end] // by_node.pieces[end] // _NODES_FOR_A_PAIR for end in sampled]
            size = max(min([-(-count // by_node.steps), *room]), 1)
        return replace(whole, by_node=by_node, target=target, by_pair=Schedule(count, size, seed))

    def _schedule(self, pieces: dict[str | None, int], split: Split | None) -> PieceSchedule:
        counts = {node_type: nodes.num_nodes for node_type, nodes in node_sets(self._graph).items()}
        own = {key: min(pieces[key], count) for key, count in counts.items() if key in pieces and count}
        options = self.samplers.options
        return PieceSchedule(self._graph.num_nodes, seed=options.seed, counts=counts, pieces=own, split=split)

    def _split(self) -> Split | None:
        """Its nodes, if they are of one type."""
        graphs = node_sets(self._graph)
        masks = {key: mask for key, nodes in graphs.items() if (mask := mask_of(nodes, self.split)) is not None}
        if len(masks) != 1:
            return None
        [(node_type, mask)] = masks.items()
        if mask.ndim != 1:
            return None
        counts = {key: nodes.num_nodes for key, nodes in graphs.items()}
        return Split(graphs[node_type].slots_where(mask).numpy(), node_type, counts)

    def _pairs(self, sampler: UniformSampler) -> PairsKey | None:
        """The split's pairs, if it is clear which are to be scored."""
        keys = [key for key, pairs in sampler.pairs.items() if key[1] == PAIRS and pairs.graph.num_edges]
        keys = [key for key in keys if key[0] in self.training.pair_types] or keys
        return keys[0] if len(keys) == 1 else None
