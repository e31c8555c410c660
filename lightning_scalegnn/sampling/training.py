"""A record of the graphs that a module was trained on, and of whether it sums over neighbours."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lightning_scalegnn.graph import AnyGraph, EdgeKey, NodeKey, ends, node_sets
from lightning_scalegnn.sampling.local_batch import Sampler
from lightning_scalegnn.sampling.neighbours import NeighbourSampler
from lightning_scalegnn.sampling.seeds import PairInputs
from lightning_scalegnn.sampling.subset import Subset
from lightning_scalegnn.sampling.uniform import UniformSampler


@dataclass(frozen=True)
class Training:
    """Checkpoints hold its fields, which are plain values. The default is training on the whole graph.

    Attributes:
        fan_outs: Of neighbourhoods.
        seed_types: The node types at which those start.
        weight_attr: By which their neighbours were drawn.
        replaces: Whether they were drawn with replacement.
        subgraph_type: Which edges their batches had.
        pieces: Of uniform samples, how many it takes to cover each node type. A type that is whole is left out.
        node_pieces: The same without the ends of the pairs that a sample was drawn for.
        pair_types: The edge type of the pairs that batches were drawn for or got negatives, if any.
        size: The seeds or pairs that a batch was drawn for.
        culprit: The layer or line that sums over neighbours without normalising.
        grows_with_batch: Whether it may sum over all of a batch's nodes or edges instead.
        depth: The hops that the module's layers make.
        is_seen: Whether the last three come from a training step, rather than from the layers alone.
    """

    fan_outs: dict[EdgeKey, tuple[int, ...]] = field(default_factory=dict)
    seed_types: tuple[NodeKey, ...] = ()
    weight_attr: str | None = None
    replaces: bool = False
    subgraph_type: str = "directional"
    pieces: dict[NodeKey, int] = field(default_factory=dict)
    node_pieces: dict[NodeKey, int] = field(default_factory=dict)
    pair_types: tuple[EdgeKey, ...] = ()
    size: int | None = None
    rescale: bool = False
    culprit: str | None = None
    grows_with_batch: bool = False
    depth: int = 0
    is_seen: bool = False

    @property
    def is_sampled(self) -> bool:
        return bool(self.fan_outs or self.pieces)

    @property
    def is_deeper_than_hops(self) -> bool:
        """If so, its first layers met nodes that had no edges."""
        return any(self.depth > len(hops) for hops in self.fan_outs.values())

    def used_fan_outs(self) -> dict[EdgeKey, set[int]]:
        """For each edge type, those of the hops in which there can be a target to choose for."""
        used: dict[EdgeKey, set[int]] = {edge_type: set() for edge_type in self.fan_outs}
        frontier = set(self.seed_types)
        for of_hop in zip(*self.fan_outs.values(), strict=True):
            chosen = {key: count for key, count in zip(used, of_hop, strict=True) if ends(key)[1] in frontier}
            for edge_type, fan_out in chosen.items():
                used[edge_type].add(fan_out)
            frontier = {ends(edge_type)[0] for edge_type, fan_out in chosen.items() if fan_out}
        return used

    def unsampled_types(self) -> list[EdgeKey]:
        """The edge types whose fan-outs keep them out of every batch."""
        return [key for key, used in self.used_fan_outs().items() if used == {0} or not any(self.fan_outs[key])]

    def why_not_whole(self) -> str | None:
        """What would make the whole graph, without the `unsampled_types`, unlike training's graphs."""
        if self.subgraph_type != "directional":
            return f"training's batches were {self.subgraph_type}"
        fan_outs = self.used_fan_outs()
        for edge_type, used in fan_outs.items():
            if 0 in used and len(used) > 1:
                return f"training left {'the edges' if edge_type is None else edge_type} out of some hops"
        if self.grows_with_batch and self.is_sampled:
            return f"{self.culprit} may grow with the batch, as a sum over its nodes or edges does"
        is_thinned = any(fan_out > 0 for used in fan_outs.values() for fan_out in used)
        if self.culprit is not None and (self.pieces or is_thinned or self.is_deeper_than_hops):
            return f"{self.culprit} depends on the number of neighbours, as a plain sum does"
        return None


def training_by(sampler: Sampler) -> Training:
    """What a sampler alone tells."""
    if isinstance(sampler, NeighbourSampler):
        inputs, shape = sampler.inputs, sampler.shape
        return Training(
            fan_outs=dict(shape.fan_outs),
            seed_types=ends(inputs.edge_type) if isinstance(inputs, PairInputs) else (inputs.node_type,),
            weight_attr=shape.weight_attr,
            replaces=shape.replaces,
            subgraph_type=shape.subgraph_type,
            pair_types=(inputs.edge_type,) if isinstance(inputs, PairInputs) else (),
            size=sampler.schedule.sample_size,
        )
    if not isinstance(sampler, UniformSampler):
        return Training()
    return Training(
        pieces=_pieces(sampler.graph, sampler.sample(0, 0, 0).subsets),
        node_pieces=_pieces(sampler.graph, sampler.by_node.subsets(0, 0, 0)),
        pair_types=() if sampler.target is None else (sampler.target[0],),
        size=None if sampler.by_pair is None else sampler.by_pair.sample_size,
        rescale=bool(sampler.rescale),
    )


def _pieces(graph: AnyGraph, subsets: Mapping[NodeKey, Subset | None]) -> dict[NodeKey, int]:
    sizes = {node_type: max(int(subset.size), 1) for node_type, subset in subsets.items() if subset is not None}
    pieces = {node_type: round(node_sets(graph)[node_type].num_nodes / size) for node_type, size in sizes.items()}
    return {node_type: count for node_type, count in pieces.items() if count > 1}
