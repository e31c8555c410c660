"""Tells the user, once, how the run is laid out and what would make it better."""

import itertools
import math
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from torch import nn

from lightning_scalegnn.batch.tensors import MIN_LENGTH
from lightning_scalegnn.comm import Grid, GridShape, Tier
from lightning_scalegnn.embedding.table import EmbeddingTable
from lightning_scalegnn.graph import TypedGraph
from lightning_scalegnn.layers import catalogue
from lightning_scalegnn.layers.adapt import layers_of
from lightning_scalegnn.planner import Workload
from lightning_scalegnn.sampling import NeighbourSampler, Residence, UniformSampler
from lightning_scalegnn.sampling.expansion import Neighbourhood
from lightning_scalegnn.sampling.schedule import FractionSchedule
from lightning_scalegnn.utils.units import format_bytes

_FEW_NEIGHBOURS = 2
_FEW_ROWS = 1024  # Below about this many rows a rank, a collective's latency outweighs the work that it saves.


class Report:
    def __init__(
        self, say: Callable[[str], None], is_first_rank: bool, module: nn.Module, strategy: str = "ScaleGNNStrategy"
    ) -> None:
        self._strategy = strategy
        self._say, self._is_first_rank, self._layers = say, is_first_rank, layers_of(module)
        self._said: set[Hashable] = set()
        self._evaluates_on: Neighbourhood | None = None

    def follow(self, module: nn.Module) -> None:
        """The module has gained or lost layers."""
        self._layers = layers_of(module)

    def grid(self, grid: Grid, workload: Workload, reason: Callable[[], str]) -> None:
        shape = grid.shape
        if self._is_new((shape, workload.training)):
            nodes, edges = workload.batch_totals
            self._say(
                f"ScaleGNN {'trains' if workload.training else 'evaluates'} on the grid {shape}: each rank holds about "
                f"{math.ceil(nodes / shape.replica_size):,} of a batch's {nodes:,} nodes and a block of about "
                f"{round(edges / (shape.x * shape.y)):,} edges."
            )
            if workload.training and (why := reason()):
                self._say(f"ScaleGNN: {why}")
        if grid.offloader is not None and self._is_new("offloads"):
            where = "scratch files" if grid.device.type == "cpu" else "the host's memory"
            self._say(f"ScaleGNN keeps what exceeds {format_bytes(grid.offloader.budget)} a rank in {where}.")

    def layers(self, tiers: Mapping[nn.Module, Tier]) -> None:
        """After each step: the layers that have run for the first time, or on a costlier tier than before."""
        news = [
            (name, f"{type(layer).__name__}, {tiers[layer].name.lower()}")
            for name, layer in self._layers.items()
            if layer in tiers and self._is_new((name, tiers[layer]))
        ]
        for text, alike in itertools.groupby(news, key=lambda pair: pair[1]):
            self._say(f"ScaleGNN layers {', '.join(name for name, _ in alike)}: {text} tier.")

    def compiled_part(self, name: str, cause: str | None) -> None:
        """`cause` is why it runs as written, if it does."""
        if not self._is_new(("compiled", name, cause)):
            return
        if cause is None:
            self._say(f"ScaleGNN runs `{name}` compiled, on each rank's rows.")
        else:
            self._say(f"ScaleGNN runs `{name}` as written, without `torch.compile`: {cause}.")

    def residence(self, residence: Residence | None) -> None:
        if residence is None or not (residence.used or residence.streamed):
            return
        if self._is_new("resident"):
            self._say(f"ScaleGNN keeps {format_bytes(residence.used)} of the graph on each device.")
        for name, share in list(residence.streamed.items()):
            if self._is_new(("streamed", name)):
                where = f"the most used {share:.0%} of {name}, and streams the rest from" if share else f"{name} in"
                memory = (
                    "pinned host memory, which it reads itself" if name in residence.pinned else "the host's memory"
                )
                self._say(f"ScaleGNN: a device has too little room. It keeps {where} {memory}.")

    def tables(self, tables: Iterable[EmbeddingTable]) -> None:
        for table in tables:
            where = "" if table.rows.grid.offloader is None else ", in slow memory"
            self._say(
                f"ScaleGNN shards the table {table.name}: {table.rows.size:,} of {len(table):,} rows on rank 0{where}."
            )

    def samples(self, sampler: UniformSampler) -> None:
        graph, schedule = sampler.graph, sampler.by_node
        size = schedule.sample_size
        if size >= graph.num_nodes or sampler.by_pair or isinstance(graph, TypedGraph) or not self._is_new("samples"):
            return
        degree = graph.num_edges / graph.num_nodes
        neighbours = degree * (size - 1) / (graph.num_nodes - 1)
        self._say(
            f"ScaleGNN samples {size:,} nodes: a node keeps about {neighbours:.1f} of its {degree:.1f} neighbours."
        )
        if isinstance(schedule, FractionSchedule):
            self._say(
                f"ScaleGNN draws {schedule.from_split:,} of them ({schedule.from_split / size:.1%}) from the "
                f"{schedule.split.inside.size:,} training nodes, which {schedule.steps:,} steps cover."
            )
        if 0 < neighbours < _FEW_NEIGHBOURS:
            # An epoch is cut into equal samples, so name a size that the sampler can really use.
            needed = math.ceil(_FEW_NEIGHBOURS * (graph.num_nodes - 1) / degree) + 1
            steps = graph.num_nodes // (needed * schedule.replicas)
            enough = -(-graph.num_nodes // (steps * schedule.replicas)) if steps else graph.num_nodes
            is_fraction = isinstance(schedule, FractionSchedule)
            whole = "`batch_size=None`" + " without `train_fraction`" * is_fraction
            instead = " in place of `rescale`" if sampler.rescale else " in place of `train_fraction`" * is_fraction
            self._warn(
                f"A node keeps only about {neighbours:.1f} neighbours in a sample of {size:,} nodes, so the model "
                f"learns little from the graph. Use {f'`batch_size={enough}`' if enough < graph.num_nodes else whole}, "
                f"or sample neighbourhoods with `num_neighbors=[15, 10, 5]`{instead}."
            )

    def neighbourhoods(
        self, sampler: NeighbourSampler, shape: GridShape, most_replicas: Callable[[], int] | None
    ) -> None:
        """`most_replicas` is for training."""
        if most_replicas is None:
            self._evaluates_on = sampler.shape
        elif shape.replica_size > 1 and self._is_new("replicas") and (replicas := most_replicas()) > shape.data:
            self._warn(
                f"Each neighbourhood is split over {shape.replica_size} ranks, which all sample it and trim only its "
                f"last layer. `{self._strategy}(data_parallel={replicas})` would be faster; a step then has "
                f"{replicas} batches."
            )

    def hops(self, layers: Sequence[nn.Module]) -> None:
        """After a step of evaluation called these. Who asks for all neighbours expects the whole graph's scores."""
        if self._evaluates_on is None:
            return
        fan_outs, num_hops = self._evaluates_on.fan_outs, self._evaluates_on.num_hops
        if any(fan_out != -1 for hops in fan_outs.values() for fan_out in hops) or not self._is_new("hops"):
            return
        depth = -(-sum(map(catalogue.hops, layers)) // len(fan_outs))  # A typed model has a layer for each type.
        by_degree = next((type(layer).__name__ for layer in layers if catalogue.reads_degrees(layer)), None)
        if by_degree is not None and num_hops <= depth:
            self._warn(
                f"{by_degree} divides by its neighbours' degrees, and the nodes of the last hop have no edges. For the "
                f"whole graph's scores it needs one more hop than the model has: "
                f"`eval_num_neighbors={[-1] * (depth + 1)}`."
            )

    def users_batch(self, num_nodes: int, shape: GridShape) -> None:
        if shape.replica_size > 1 and num_nodes < _FEW_ROWS * shape.replica_size and self._is_new("small"):
            world_size = shape.replica_size * shape.data
            sizes = [size for size in range(1, world_size + 1) if world_size % size == 0]
            best = max(size for size in sizes if size == 1 or num_nodes >= _FEW_ROWS * size)
            self._warn(
                f"A batch of {num_nodes:,} nodes is too small to gain from being split over {shape.replica_size} "
                f"ranks. `{self._strategy}(data_parallel={world_size // best})` would be faster."
            )

    def allow_whole_batches(self) -> None:
        self._said.add("whole")

    def whole_batch(self, batch: object, shards_tensors: bool) -> None:
        if self._is_new("whole"):
            lacks = f", and no tensor or buffer has a dim of {MIN_LENGTH:,} or more" if shards_tensors else ""
            option = "" if shards_tensors else " pass `shard_tensors=True` to split plain tensors and buffers,"
            self._warn(
                f"The batch, a {type(batch).__name__}, holds no PyG graph that can be sharded{lacks}, so every rank "
                f"of a replica computes all of it. Yield a `Data` or `HeteroData`,{option} or set `data_parallel` to "
                "the number of devices. A `Data` without `x` or `pos` needs `n_id=torch.arange(num_nodes)`."
            )

    def _is_new(self, topic: Hashable) -> bool:
        is_new = topic not in self._said
        self._said.add(topic)
        return is_new

    def _warn(self, message: str) -> None:
        if self._is_first_rank:
            warnings.warn(message, stacklevel=3)
