"""Where a batch of neighbourhoods starts: at nodes, or at the ends of pairs. It is worked out on the host."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import scalegnn_kernels as kernels
from lightning_scalegnn.graph import AnyGraph, EdgeKey, Graph, Kind, NodeKey, ends, ids_of, node_sets, slots_of
from lightning_scalegnn.graph.attributes import pair_suffix
from lightning_scalegnn.graph.fingerprint import fingerprint
from lightning_scalegnn.sampling.links import PAIRS, Pairs, repeated
from lightning_scalegnn.sampling.local_batch import Extra, Extras
from lightning_scalegnn.sampling.own_edges import OwnEdgeTypes
from lightning_scalegnn.sampling.relations import Relation, derived, times_name, times_of
from lightning_scalegnn.sampling.schedule import Schedule
from lightning_scalegnn.utils.device import upload
from scalegnn_kernels.neighbours.barring import Barred, by_row
from scalegnn_kernels.permutation import permute_array


@dataclass(frozen=True, kw_only=True)
class SeedSchedule(Schedule):
    """`num_nodes` counts the inputs. Batches are full, but the replicas share an epoch's last step evenly.

    With `drops_last`, a last step that cannot fill every replica's batch is left out.
    """

    shuffles: bool
    drops_last: bool = False

    may_repeat = False  # whether a batch may have an input twice

    @property
    def steps(self) -> int:
        if self.batch_size is None:
            return 1
        in_step = self.batch_size * self.replicas
        return self.num_nodes // in_step if self.drops_last else -(-self.num_nodes // in_step)

    @property
    def sample_size(self) -> int:
        return min(self.batch_size or self.num_nodes, -(-self.num_nodes // self.replicas))

    def numbers(self, epoch: int, step: int, replica: int) -> Tensor:
        """Which inputs. If the last step has fewer than replicas, the epoch's first ones come again."""
        size = (self.batch_size or self.num_nodes) * self.replicas
        count = max(min(self.num_nodes - step * size, size), self.replicas)
        first, end = (step * size + count * edge // self.replicas for edge in (replica, replica + 1))
        turns = np.arange(first, end)
        if end > self.num_nodes:
            turns %= self.num_nodes
        if self.shuffles:
            turns = permute_array(turns, self.num_nodes, kernels.mix(self.seed, epoch))
        return torch.from_numpy(turns)


@dataclass(frozen=True, kw_only=True)
class ListedSchedule(SeedSchedule):
    """An epoch's batches as a torch sampler has listed them. The replicas take turns, and fill up the last step.

    Attributes:
        batches: The inputs of each. Until they are listed, full batches in order stand in for them.
        is_one_share: Whether they are those of one replica alone.
    """

    num_batches: int
    batches: Sequence[Tensor] | None = field(default=None, repr=False, compare=False)
    is_one_share: bool = False

    may_repeat = True

    @property
    def steps(self) -> int:
        return self.num_batches if self.is_one_share else -(-self.num_batches // self.replicas)

    def numbers(self, epoch: int, step: int, replica: int) -> Tensor:
        if self.batches is None:
            return super().numbers(epoch, step, replica)
        return self.batches[step if self.is_one_share else (step * self.replicas + replica) % self.num_batches]

    def options(self) -> dict[str, object]:
        return {name: value for name, value in super().options().items() if name != "batches"}


class Seeds(NamedTuple):
    """In disjoint batches each seed has a *tree*. Trees are numbered through the types, in this order."""

    slots: Mapping[NodeKey, Tensor]
    times: Tensor | None  # of each tree
    extras: Extras
    num_inputs: int
    owners: Tensor | None = None  # the input of each tree, unless the inputs simply take turns

    def inputs_of(self, trees: Tensor) -> Tensor:
        return trees % self.num_inputs if self.owners is None else upload(self.owners, trees.device)[trees]


@dataclass(frozen=True, eq=False)
class NodeInputs:
    """The nodes that a stage's batches start from.

    Attributes:
        ids: `None` for all.
        are_listed: Whether the user gave a list. As in PyG, `input_id` is then a position in it, and otherwise the id.
        times: Of each, if the user gave them.
        names: The `input_id` of each, if the user gave them.
    """

    graph: AnyGraph
    node_type: NodeKey
    ids: Tensor | None
    are_listed: bool = False
    times: Tensor | None = None
    names: Tensor | None = None
    has_repeats: bool = False

    def __len__(self) -> int:
        return self.nodes.num_nodes if self.ids is None else len(self.ids)

    @property
    def nodes(self) -> Graph:
        return node_sets(self.graph)[self.node_type]

    def describe(self) -> object:
        return self.node_type, len(self), *_checksums(self.ids, self.times, self.names)

    def seeds(self, numbers: Tensor, key: int, time_attr: str | None, is_disjoint: bool) -> Seeds:
        nodes = self.nodes
        ids = numbers if self.ids is None else self.ids.index_select(0, numbers)
        count = ids.shape[0]
        slots = slots_of(ids, nodes.num_nodes)
        extras = {"input_id": Extra(numbers if self.are_listed else ids)}
        if self.names is not None:
            extras["input_id"] = Extra(self.names[numbers])
        times = None
        if self.times is not None:
            times = self.times[numbers]
            extras["seed_time"] = Extra(times)
        elif time_attr is not None:
            of_nodes = times_of(nodes, times_name(nodes, time_attr, Kind.NODE), Kind.NODE)
            assert of_nodes is not None
            times = of_nodes[slots]
        extras["batch_size"] = Extra(count)
        return Seeds({self.node_type: slots}, None if time_attr is None else times, {self.node_type: extras}, count)


@dataclass(frozen=True, eq=False)
class Negatives:
    """What PyG's `NegativeSampling` can ask for beyond a whole number of uniform negatives for each pair.

    Attributes:
        ratio: Of negatives to pairs. The pairs' `amount` is this, rounded up.
        weights: For the sources and for the targets, by slot. Negatives are drawn in proportion.
    """

    ratio: float | None = None
    weights: tuple[Tensor | None, Tensor | None] = (None, None)


@dataclass(frozen=True, eq=False)
class PairInputs:
    """The pairs that a stage's batches start from.

    Attributes:
        time_name: The attribute of the pairs that has their times.
        own_edges: If it is given, no pair samples its own edge. In PyG's loader a pair may.
        names: The `input_id` of each, if the user gave them.
    """

    graph: AnyGraph
    edge_type: EdgeKey
    pairs: Pairs
    time_name: str | None
    own_edges: OwnEdgeTypes | None = None
    negatives: Negatives = field(default_factory=Negatives)
    names: Tensor | None = None

    def __len__(self) -> int:
        return self.pairs.graph.num_edges

    def describe(self) -> object:
        negatives = self.pairs.mode, self.negatives.ratio or self.pairs.amount
        contents = *fingerprint(self.pairs.graph).values(), *_checksums(*self.negatives.weights, self.names)
        return self.edge_type, len(self), *negatives, self.own_edges, *contents

    def ends_of(self, numbers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The entries of the pairs at these positions of `edge_label_index`, and their sources' and targets' slots."""
        graph = self.pairs.graph
        entries = derived(graph, "entries", None, lambda: _inverse(graph.edge_ids))[numbers].long()
        targets = torch.searchsorted(graph.adjacency.indptr, entries, right=True) - 1
        return entries, graph.adjacency.indices[entries].long(), targets

    def barred(
        self, numbers: Tensor, relations: Mapping[EdgeKey, Relation], is_disjoint: bool
    ) -> dict[EdgeKey, Barred]:
        """By edge type, the entries that each of these pairs and its negatives may not sample.

        Pairs that share their nodes share these too, which are then listed by row.
        """
        if self.own_edges is None:
            return {}
        entries, sources, targets = self.ends_of(numbers)
        all_times = times_of(self.pairs.graph, self.time_name, Kind.EDGE)
        times = torch.zeros_like(entries) if all_times is None else all_times[entries]
        found = self.own_edges.barred(relations, sources, targets, times)
        if is_disjoint:
            return found
        return {edge_type: by_row(barred, relations[edge_type].adjacency) for edge_type, barred in found.items()}

    def seeds(self, numbers: Tensor, key: int, time_attr: str | None, is_disjoint: bool) -> Seeds:
        """Named, ordered and drawn as by PyG's `LinkNeighborLoader`."""
        (entries, *slots), types, mode = self.ends_of(numbers), ends(self.edge_type), self.pairs.mode
        times = (
            None if (all_times := times_of(self.pairs.graph, self.time_name, Kind.EDGE)) is None else all_times[entries]
        )
        count = len(numbers)
        num_negatives = math.ceil(count * (self.negatives.ratio or self.pairs.amount))
        for end in {None: (), "triplet": (1,), "binary": (0, 1)}[mode]:
            negatives = self._negatives(end, numbers, kernels.mix(key, end), time_attr, times)
            slots[end] = torch.cat([slots[end], negatives[:num_negatives]])
        by_type = {types[0]: torch.cat(slots)} if types[0] == types[1] else dict(zip(types, slots, strict=True))
        rows = []
        for node_type, given in by_type.items():
            rows.append(torch.arange(len(given), device="cpu"))
            if not is_disjoint:
                num_nodes = node_sets(self.graph)[node_type].num_nodes
                ids, rows[-1] = ids_of(given, num_nodes).unique(return_inverse=True)
                by_type[node_type] = slots_of(ids, num_nodes)
        sources, targets = torch.cat(rows).split([len(each) for each in slots])
        bounds = len(by_type[types[0]]), len(by_type[types[1]])
        extras = self._extras(numbers, entries, sources, targets, bounds, times)
        if not is_disjoint:
            return Seeds(by_type, None, extras, count)
        owners = torch.cat([torch.arange(len(each), device="cpu") % count for each in slots])
        tree_times = None if times is None else times[owners]
        return Seeds(by_type, tree_times, extras, count, owners if num_negatives % count else None)

    def _negatives(self, end: int, numbers: Tensor, key: int, time_attr: str | None, times: Tensor | None) -> Tensor:
        """Drawn among the nodes that exist at each pair's time, or else the earliest node."""
        nodes = node_sets(self.graph)[ends(self.edge_type)[end]]
        amount = self.pairs.amount
        weights = self.negatives.weights[end]
        high, low = kernels.uniform(key, numbers, 2 * amount).double().split(amount, 1)
        shares = (high + low * 2.0**-24).t()
        name = times_name(nodes, time_attr, Kind.NODE)
        if times is None or (born := times_of(nodes, name, Kind.NODE)) is None:
            if weights is None:
                return (shares * nodes.num_nodes).long().reshape(-1)
            sums = derived(self.pairs.graph, f"weights of end {end}", None, lambda: weights.cumsum(0))
            return torch.searchsorted(sums, (shares * sums[-1]).reshape(-1), right=True)
        ascending, slots = derived(nodes, "by time", name, lambda: born.sort(stable=True))
        existing = torch.searchsorted(ascending, times, right=True)
        if weights is None:
            return slots[(shares * existing).long().reshape(-1)]
        version = nodes.version_of(name or "")
        sums = derived(
            self.pairs.graph, f"weights of end {end} in time", None, lambda: weights[slots].cumsum(0), version
        )
        totals = sums[(existing - 1).clamp(min=0)] * (existing > 0)
        places = torch.searchsorted(sums, (shares * totals).contiguous(), right=True)
        return slots[places.where(totals > 0, 0).reshape(-1)]

    def _extras(
        self,
        numbers: Tensor,
        entries: Tensor,
        sources: Tensor,
        targets: Tensor,
        bounds: tuple[int, int],
        times: Tensor | None,
    ) -> Extras:
        graph, mode, amount, count = self.pairs.graph, self.pairs.mode, self.pairs.amount, len(numbers)
        rows, copies = graph.edge_rows(entries), 1 + amount if mode == "binary" else 1
        own = {"input_id": Extra(numbers if self.names is None else self.names[numbers])}
        extras: Extras = {self.edge_type: own}
        for name, (kind, _, dim) in graph.attributes.items():
            if (
                kind is Kind.EDGE
                and (suffix := pair_suffix(name))
                and not (mode == "triplet" and name == self.time_name)
            ):
                own[f"edge_label_{suffix}"] = Extra(repeated(graph.take(name, rows), copies, dim), "pairs", dim)
        if mode == "triplet":
            of_sources, of_targets = (extras.setdefault(node_type, {}) for node_type in ends(self.edge_type))
            of_sources["src_index"] = Extra(sources, "pairs", below=bounds[:1])
            of_targets["dst_pos_index"] = Extra(targets[:count], "pairs", below=bounds[1:])
            negatives = targets[count:].view(amount, count).t().squeeze(1).contiguous()
            of_targets["dst_neg_index"] = Extra(negatives, "pairs", below=bounds[1:])
            if times is not None:
                of_sources["seed_time"] = of_targets["seed_time"] = Extra(times)
            return extras
        own[PAIRS] = Extra(torch.stack([sources, targets]), "pairs", 1, bounds)
        labels = graph.take("edge_label", rows) if self.pairs.has_labels else None
        if mode == "binary":
            labels = torch.ones(count, device="cpu") if labels is None else labels
            labels = torch.cat([labels, labels.new_zeros(len(sources) - count, *labels.shape[1:])])
        if labels is not None:
            own["edge_label"] = Extra(labels, "pairs")
        if times is not None:
            own["edge_label_time"] = Extra(times.repeat(copies)[: len(sources)], "pairs")
        return extras


Inputs = NodeInputs | PairInputs


def _checksums(*tensors: Tensor | None) -> list[int]:
    return [zlib.crc32(tensor.contiguous().numpy().data) for tensor in tensors if tensor is not None]


def _inverse(order: Tensor) -> Tensor:
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order), dtype=order.dtype, device=order.device)
    return inverse
