"""Refuses a link split whose held-out pairs are known to the model, as edges or as pairs to train on."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lightning_scalegnn.graph import AnyGraph, EdgeKey, Graph, Kind, edge_sets
from lightning_scalegnn.graph.attributes import pair_suffix
from lightning_scalegnn.graph.lookup import Probe, look_up, reciprocity, values_at
from lightning_scalegnn.graph.times import time_name
from lightning_scalegnn.sampling.links import SPLITS, PairsKey, stage_pairs
from lightning_scalegnn.sampling.relations import times_name
from lightning_scalegnn.sampling.reverses import is_reverse, leading_back

_NEGLIGIBLE = 0.01  # of the pairs
_RAREST = 0.001  # Chance explains what happens in this share of random graphs.
_PROBED, _PROBED_IN_DOUBT = 2_000, 100_000  # pairs
_MOST_BY_CHANCE = 0.25
_MOST_REPEATED = 0.9
_RELATIONS = ("edge_type", "edge_reltype")


class _Known(NamedTuple):
    """Edges or pairs in which a held-out pair must not be.

    Attributes:
        key: Their edge type.
        what: What they are, for the error.
        is_reversed: Whether they lead from the pairs' targets to their sources.
    """

    edges: Graph
    key: EdgeKey
    what: str
    is_reversed: bool = False


@dataclass(frozen=True)
class LinkSplit:
    """The graphs of the three stages.

    Attributes:
        time_attr: If it is given, no pair sees its own edge or a later one, so only training on a pair leaks it.
        trained_edges: The edge types whose edges are themselves the pairs to train on.
    """

    graphs: Mapping[str, AnyGraph]
    time_attr: str | None
    trained_edges: tuple[EdgeKey, ...]

    def refuse_leaks(self) -> None:
        for split in SPLITS[1:]:
            for (edge_type, name), pairs in self._held_out(split).items():
                positives = _positives(pairs, _PROBED)
                if len(positives.entries) == 0 or _are_labelled_edges(pairs, edge_sets(self.graphs[split])[edge_type]):
                    continue
                for known in self._known(split, edge_type):
                    if share := self._leaked_share(edge_type, pairs, positives, known):
                        raise ValueError(self._message(share, split, name, known))

    def _held_out(self, split: str) -> dict[PairsKey, Graph]:
        trained = [pairs.graph for pairs in stage_pairs(self.graphs["train"], "train").values()]
        return {
            (edge_type, name): pairs.graph
            for (edge_type, name), pairs in stage_pairs(self.graphs[split], split).items()
            if _is_positive(name) and (name.startswith(f"{split}_") or pairs.graph not in trained)
        }

    def _known(self, split: str, edge_type: EdgeKey) -> Iterator[_Known]:
        train = self.graphs["train"]
        stages = {self.graphs[split]: f"the {split} graph's edges"} | {train: "the training graph's edges"}
        for graph, what in reversed(stages.items()):
            edges = edge_sets(graph)
            if edge_type not in edges:
                continue
            if self.time_attr is None:
                yield _Known(edges[edge_type], edge_type, what)
                yield from (_Known(edges[other], other, what, True) for other in leading_back(graph, edge_type))
        if edge_type not in edge_sets(train):
            return
        trained = [
            pairs.graph
            for (key, name), pairs in stage_pairs(train, "train").items()
            if key == edge_type and _is_positive(name) and not name.startswith(("val_", "test_"))
        ]
        if self.time_attr is not None and edge_type in self.trained_edges:
            trained.append(edge_sets(train)[edge_type])
        for pairs in trained:
            yield _Known(pairs, edge_type, "the pairs to train on")
            if edge_type in leading_back(train, edge_type):
                yield _Known(pairs, edge_type, "the pairs to train on", True)

    def _leaked_share(self, edge_type: EdgeKey, pairs: Graph, positives: Probe, known: _Known) -> float:
        """The share of the pairs that is known, or 0 if a right split of such a graph could have that much."""
        shape = pairs.adjacency.shape[::-1] if known.is_reversed else pairs.adjacency.shape
        if known.edges.adjacency.shape != shape:  # The graphs have other nodes.
            return 0
        probe = positives.flipped() if known.is_reversed else positives
        is_known = look_up(known.edges, probe).is_edge
        if _has_flat_labels(known.edges):  # A negative to train on tells nothing.
            is_known &= look_up(known.edges, probe, "edge_label").greatest > 0
        own_times, known_times = self._times(pairs), self._times(known.edges)
        are_times_compared = own_times is not None and known_times is not None
        if own_times is not None and known_times is not None:  # An earlier event between the two nodes is history.
            is_known &= look_up(known.edges, probe, known_times).greatest >= values_at(pairs, own_times, probe.entries)
        share = float(is_known.double().mean())
        usual = min(known.edges.num_edges / math.prod(shape), _MOST_BY_CHANCE)
        if not _exceeds(share, usual, len(is_known)):
            more = _positives(pairs, _PROBED_IN_DOUBT) if share > _NEGLIGIBLE else positives
            return self._leaked_share(edge_type, pairs, more, known) if len(more.entries) > len(is_known) else 0
        if known.is_reversed and not is_reverse(*self._as_split(known.key, edge_type)):
            if known.key != edge_type:  # It is another relation.
                return 0
            usual = max(usual, min(2 * reciprocity(known.edges), _MOST_BY_CHANCE))
        # Where the pairs do not say which relation or time is meant, they may repeat edges as the edges do.
        edges = edge_sets(self.graphs["train"]).get(known.key, known.edges)
        for name in (_flat(edges, _RELATIONS), None if are_times_compared else self._times(edges)):
            if name is not None:
                usual = max(usual, min(3 * _repeated_share(edges, known.is_reversed, name), _MOST_REPEATED))
        return share if _exceeds(share, usual, len(is_known)) else 0

    def _as_split(self, other: EdgeKey, edge_type: EdgeKey) -> tuple[AnyGraph, EdgeKey, EdgeKey, list[Graph]]:
        """The arguments of `is_reverse`, for the graph as it was before it was split."""
        graphs = dict.fromkeys(self.graphs.values())
        first = next(graph for graph in graphs if {other, edge_type} <= edge_sets(graph).keys())
        shape = edge_sets(first)[edge_type].adjacency.shape
        later = [edge_sets(graph).get(edge_type) for graph in graphs if graph is not first]
        return first, other, edge_type, [edges for edges in later if edges and edges.adjacency.shape == shape]

    def _times(self, edges: Graph) -> str | None:
        names = [name for name in edges.attributes if pair_suffix(name) == "time"]
        names += [times_name(edges, self.time_attr, Kind.EDGE) or "", time_name(edges.attributes) or ""]
        return _flat(edges, tuple(names))

    def _message(self, share: float, split: str, name: str, known: _Known) -> str:
        of_type = f" of type {known.key}" if known.key else ""
        if self.time_attr is not None:
            fix = "List only the events of the training period as `train_edge_label_index`, with their times."
        elif known.is_reversed:
            fix = (
                "Take their reverses out too: for `RandomLinkSplit` set `is_undirected` or `rev_edge_types`, and for "
                "`scalegnn convert` pass `--undirected`."
            )
        else:
            fix = "Take them out, and merge repeated edges before the split. For events in time, pass `time_attr`."
        return (
            f"{share:.0%} of the {split} pairs in `{name}` are{', reversed,' * known.is_reversed} among "
            f"{known.what}{of_type}, which gives the model its answers. {fix} If the task is to predict links that "
            "repeat or return known ones, pass `allow_known_pairs=True`."
        )


def _is_positive(name: str) -> bool:
    return "neg" not in name.split("_")


def _flat(edges: Graph, names: tuple[str, ...]) -> str | None:
    """The first of these attributes that is a tensor with one number for each edge."""
    for name in names:
        value = edges.tensor(name)
        if value is not None and edges.attributes[name].kind is Kind.EDGE and value.numel() == edges.num_edges:
            return name
    return None


def _has_flat_labels(edges: Graph) -> bool:
    return _flat(edges, ("edge_label",)) is not None


def _positives(pairs: Graph, most: int) -> Probe:
    """A sample of those whose label is above 0, however rare they are."""
    if not _has_flat_labels(pairs):
        return Probe.of(pairs, most=most)
    is_positive = pairs.attributes["edge_label"].value.reshape(-1) > 0
    entries = (is_positive[pairs.edge_ids] if pairs.has_rows_by_id else is_positive).nonzero()[:, 0]
    return Probe.of(pairs, entries[:: 1 + len(entries) // most].contiguous())


def _are_labelled_edges(pairs: Graph, edges: Graph) -> bool:
    """Whether the task is to classify or rate edges: all pairs are edges, whatever their label."""
    labels = pairs.tensor("edge_label")
    if labels is None or bool((labels == labels[0]).all()):
        return False
    return bool(look_up(edges, Probe.of(pairs)).is_edge.all())


def _exceeds(share: float, usual: float, count: int) -> bool:
    """Whether so large a share of `count` pairs is no accident, by the tail of the binomial distribution."""
    if share <= max(usual, _NEGLIGIBLE):
        return False
    hits = torch.arange(round(share * count), count + 1, dtype=torch.float64, device="cpu")
    chances = torch.distributions.Binomial(count, hits.new_tensor(usual)).log_prob(hits).exp()
    return float(chances.sum()) < _RAREST


def _repeated_share(edges: Graph, is_reversed: bool, name: str) -> float:
    """The share of the edges that have a twin, or a reverse, with another value of this attribute."""
    probe = Probe.of(edges)
    if is_reversed and edges.num_nodes == edges.num_sources:
        probe = probe.flipped()
    found, own = look_up(edges, probe, name), values_at(edges, name, probe.entries)
    return float((found.is_edge & ((found.least != own) | (found.greatest != own))).double().mean())
