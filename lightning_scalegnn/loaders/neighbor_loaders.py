"""Loaders that take the place of PyG's, with their arguments and their batches."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lightning_scalegnn.batch.ordinary import Batch, store_of
from lightning_scalegnn.graph import AnyGraph
from lightning_scalegnn.loaders.drop_in import DropInLoader
from lightning_scalegnn.sampling import arguments
from lightning_scalegnn.sampling.expansion import Neighbourhood
from lightning_scalegnn.sampling.seeds import NodeInputs, PairInputs


class NeighborLoader(DropInLoader):
    """Batches of nodes with their sampled neighbourhoods, in place of `torch_geometric.loader.NeighborLoader`.

    It needs no compiled add-on and no worker. Under `strategy="scalegnn"` its batches are sharded.

    Args:
        data: A `Data` or `HeteroData`, or the path of a store.
        num_neighbors: So many in each hop, or -1 for all. In a typed graph it may be a dict by edge type.
        input_nodes: The seeds: a mask, a list of ids, or the name of an attribute that holds either. By default all
            nodes. In a typed graph `(type, nodes)`, or a type alone.
        input_time: With `time_attr`, an integer or a date for each seed. By default their own.
        replace: Draw neighbours with replacement.
        subgraph_type: `"bidirectional"` adds the reverses of the edges that were drawn, and `"induced"` takes all
            edges between the nodes that were.
        disjoint: Give each seed a subgraph of its own.
        temporal_strategy: `"last"` takes the latest neighbours.
        time_attr: The name of the nodes' or edges' times. No neighbour or edge is later than its seed.
        weight_attr: The name of the edges' weights, in proportion to which neighbours are drawn.
        transform: Applied to each batch.
        transform_sampler_output: Refused.
        is_sorted: Has no effect.
        filter_per_worker: Has no effect.
        neighbor_sampler: Refused.
        directed: `False` stands for `subgraph_type="induced"`.
        input_id: What a batch's `input_id` calls each seed.
        shared_neighbors: Let nodes prefer the same neighbours, so that a batch is smaller.
        seed: Fixes the order and the samples. By default they follow `torch.manual_seed`.
        **kwargs: Those of a `DataLoader`, such as `batch_size`, `shuffle`, `drop_last` and `sampler`.
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        input_nodes: Any = None,
        input_time: Any = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: None = None,
        directed: bool = True,
        *,
        input_id: Tensor | None = None,
        shared_neighbors: bool = False,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        if input_time is not None and time_attr is None:
            raise ValueError("'input_time' is set, so `time_attr` must name the graph's times. Pass it, or neither.")
        self.data = data
        self.num_neighbors = num_neighbors
        self.input_nodes = input_nodes
        self.input_time = input_time
        self.replace = replace
        self.subgraph_type = subgraph_type
        self.disjoint = disjoint
        self.temporal_strategy = temporal_strategy
        self.time_attr = time_attr
        self.weight_attr = weight_attr
        self.transform = transform
        self.filter_per_worker = filter_per_worker
        self.directed = directed
        self.input_id = input_id
        self.shared_neighbors = shared_neighbors
        self.seed = seed
        super().__init__(kwargs, neighbor_sampler, transform_sampler_output)

    def _inputs(self, graph: AnyGraph, shape: Neighbourhood) -> NodeInputs:
        return arguments.node_inputs(graph, shape, self.input_nodes, self.input_time, self.input_id)


class LinkNeighborLoader(DropInLoader):
    """Batches of pairs with their ends' neighbourhoods, in place of `torch_geometric.loader.LinkNeighborLoader`.

    The arguments that are not listed are those of `NeighborLoader`.

    Args:
        edge_label_index: The pairs, as `[2, pairs]` or as the name of a set that the graph holds. By default all
            edges. In a typed graph `(edge_type, pairs)`, or an edge type alone.
        edge_label: A label for each pair, or the name of the attribute that holds them.
        edge_label_time: With `time_attr`, an integer or a date for each pair, or such a name.
        neg_sampling: PyG's `NegativeSampling`, or its arguments as a dict, a tuple or the mode alone.
        neg_sampling_ratio: So many `"binary"` negatives for each pair.
        exclude_seed_edges: Leave the pairs' own edges and their reverses out of the batch.
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        edge_label_index: Any = None,
        edge_label: Any = None,
        edge_label_time: Any = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        neg_sampling: Any = None,
        neg_sampling_ratio: float | None = None,
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: None = None,
        directed: bool = True,
        *,
        input_id: Tensor | None = None,
        exclude_seed_edges: bool = False,
        shared_neighbors: bool = False,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        if edge_label_time is None and time_attr is not None:
            raise ValueError("'edge_label_time' is not set, but with `time_attr` each pair needs a time. Pass them.")
        if edge_label_time is not None and time_attr is None:
            raise ValueError(
                "'edge_label_time' is set, so `time_attr` must name the graph's times. Pass it, or neither."
            )
        self.data = data
        self.num_neighbors = num_neighbors
        self.edge_label_index = edge_label_index
        self.edge_label = edge_label
        self.edge_label_time = edge_label_time
        self.replace = replace
        self.subgraph_type = subgraph_type
        self.disjoint = disjoint
        self.temporal_strategy = temporal_strategy
        self.neg_sampling = arguments.negative_sampling(neg_sampling, neg_sampling_ratio)
        self.time_attr = time_attr
        self.weight_attr = weight_attr
        self.transform = transform
        self.filter_per_worker = filter_per_worker
        self.directed = directed
        self.input_id = input_id
        self.exclude_seed_edges = exclude_seed_edges
        self.shared_neighbors = shared_neighbors
        self.seed = seed
        super().__init__(kwargs, neighbor_sampler, transform_sampler_output)

    def _inputs(self, graph: AnyGraph, shape: Neighbourhood) -> PairInputs:
        return arguments.pair_inputs(
            graph,
            shape,
            self.edge_label_index,
            labels=self.edge_label,
            times=self.edge_label_time,
            input_id=self.input_id,
            sampling=self.neg_sampling,
            excludes_own_edges=bool(self.exclude_seed_edges),
        )

    def _in_pygs_form(self, batch: Batch) -> Batch:
        """As in PyG, the edges' attributes of these names give way, since they would pass for the pairs'."""
        assert isinstance(self.source.inputs, PairInputs) and not isinstance(batch, tuple)
        pairs = store_of(batch, self.source.inputs.edge_type)
        has_triplets = self.neg_sampling is not None and self.neg_sampling.is_triplet()
        if self.edge_label is None and self.neg_sampling is None:
            del pairs["edge_label"]
        if self.edge_label_time is None or has_triplets:
            del pairs["edge_label_time"]
        return super()._in_pygs_form(batch)
