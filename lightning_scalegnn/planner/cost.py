"""One step on one grid, as a typical rank sees it."""

import itertools
import math
from dataclasses import dataclass, replace
from itertools import permutations

from lightning_scalegnn import paging
from lightning_scalegnn.comm import GridShape
from lightning_scalegnn.ops.block import COMPACT_BELOW
from lightning_scalegnn.ops.chunked.memory import CHUNK_BYTES
from lightning_scalegnn.planner.inputs import AttentionWidths, Cluster, Layer, Model, Workload

_LINE_BYTES = 64  # A narrower slice of a row costs as much to fetch as this.
_CUT_PASSES = 4  # Each edge of a block is renumbered, given loops, normalised and transposed.
_ROW_PASSES = 5  # A norm, an activation, dropout and a residual read and write this many rows, both ways together.
_BLOCK_BYTES, _FORWARD_BLOCK_BYTES = 26, 17  # an edge: its column and value, with the transpose and the order for it
_PATTERN_BYTES = 16  # the same without values
_NODE_BYTES = 40  # a node along a block: its slot, offsets and degree
_EDGE_TENSORS = 3  # of edges x width that a general layer makes
_INDEX_BYTES = 56  # an edge of a general layer: its ends, as the module and as the chunks name them
_SOFTMAX_BYTES = 384  # Attention's work on an edge, whatever its heads, costs as much as fetching this.
_MARGIN = 3  # What a step does between its layers is unknown, so a budget must be this ample to be ignored.
_TABLE_COPIES = 3  # the table and Adam's moments; its gradient may be sparse
_WEIGHT_COPIES = 5  # weight, gradient, Adam's two moments, and the bucket that travels
_COMMUNICATOR_BYTES = 400 << 20  # a guess at what NCCL keeps on a device for each group
_RESIDENT_SHARE = 0.8  # of a device's memory, the most that the graph and a step take together
_STEP_DOUBT = 1.5  # What a step does between its layers is unknown, so the graph leaves it this much more.
_HOST_RATE, _HOST_EDGE_RATE = 5e9, 4e8  # bytes that a host gathers for its device in a second, and edges that it scans


@dataclass(frozen=True)
class Estimate:
    shape: GridShape
    computing: float  # seconds
    communicating: float
    bytes_sent: float
    memory: float
    offloads: bool = False
    beside_budget: float = 0  # the memory that no budget covers
    bytes_between_hosts: float = 0  # that leave one host
    room: float = 0  # what the step leaves of a device's memory, for the graph to stay there
    resident: float = 0  # what the graph would take there
    whole_messages: float = 0  # what is added if the general layers' messages cannot be computed in chunks

    @property
    def most_memory(self) -> float:
        return self.memory + self.whole_messages

    @property
    def seconds(self) -> float:
        return self.computing + self.communicating


def estimate(shape: GridShape, workload: Workload, model: Model, cluster: Cluster) -> Estimate:
    """With the axes nested so that the least crosses between hosts."""
    step = _Step(shape, workload, model.with_features(workload.features), cluster)
    traffic = step.traffic()
    nestings = map("".join, permutations("xyz")) if shape.replica_size > cluster.ranks_per_host else ["xyz"]
    step.shape = shape = replace(shape, nesting=min(nestings, key=lambda nesting: step.leaving(traffic, nesting)))
    memory, beside, whole = step.memory(), step.weights() + step.bookkeeping(), step.whole_messages()
    offloads = _MARGIN * max(memory + whole - step.weights(), step.least_data()) > cluster.budget
    room = min(most_room(cluster), cluster.budget - _STEP_DOUBT * (memory + whole - step.weights()))
    memory, most = (min(need, cluster.budget + beside) + step.communicators() for need in (memory, memory + whole))
    room = max(0, min(room, _RESIDENT_SHARE * cluster.memory - _STEP_DOUBT * most)) * cluster.has_devices
    seconds = max(step.computing(), step.streaming(room)), step.communicating(traffic)
    leaving, beside = step.leaving(traffic, shape.nesting), beside + step.communicators()
    sent, resident = sum(traffic.values()), sum(step.resident())
    return Estimate(shape, *seconds, sent, memory, offloads, beside, leaving, room, resident, most - memory)


def most_room(cluster: Cluster) -> float:
    """For the graph on a device, before a step's needs are known."""
    return min(_RESIDENT_SHARE * cluster.memory, cluster.budget)


def least_budget(workload: Workload, model: Model) -> int:
    """For the work on one row."""
    layers = model.with_features(workload.features).layers
    widths = [workload.features, _LINE_BYTES // 8, *(max(layer.inputs, layer.outputs) for layer in layers)]
    widths += [a.queries + a.sources + a.edge_features for layer in layers if (a := layer.attention)]
    return paging.least_budget(max(widths) * max(4, model.value_bytes))


class _Step:
    def __init__(self, shape: GridShape, workload: Workload, model: Model, cluster: Cluster) -> None:
        self.shape, self.workload, self.model, self.cluster = shape, workload, model, cluster
        x, y, _ = shape.axes
        self.rows = workload.num_nodes / shape.replica_size
        self.block_edges = workload.num_edges / (x * y)
        # Of another rank's rows, the share that travels: a source is wanted where one of its targets is.
        self.sources, self.targets = (kept if (kept := workload.reached(n)) < COMPACT_BELOW else 1 for n in (x, y))
        self.sparse = [layer for layer in model.layers if layer.hops]
        self.products = [layer for layer in self.sparse if layer.is_fused and not layer.attention]
        self.attending = [(layer, layer.attention) for layer in self.sparse if layer.attention]
        self.general = [layer for layer in self.sparse if not layer.is_fused]
        self.first = next((layer for layer in model.layers if layer.inputs == workload.features), None)

    def passes(self, layer: Layer) -> int:
        """Products forward and backward. The sum of raw features needs no gradient."""
        sums_features = layer is self.first and layer.inputs <= layer.outputs and not layer.attention
        return layer.hops * (1 + (self.workload.training and not sums_features))

    def head_share(self, attention: AttentionWidths) -> float:
        """Of the heads, what the busiest rank along z has."""
        return -(-attention.heads // self.shape.z) / attention.heads

    def traffic(self) -> dict[str, float]:
        """The bytes that a rank sends, by group."""
        (x, y, z), model, world = self.shape.axes, self.model, self.shape.replica_size * self.shape.data
        fused = sum(self.passes(layer) * layer.width for layer in self.products)
        general = sum(self.passes(layer) * layer.message_width for layer in self.general)
        share = self.rows * fused * model.wire_bytes
        sent = {"x": share * (x - 1) * self.sources, "y": share * (y - 1) * self.targets, "z": 2 * share * (z - 1) / z}
        sent["replica"] = self.fetched_rows() * general * model.value_bytes
        for layer, attention in self.attending:
            for axis, size in self.attention_traffic(layer, attention).items():
                sent[axis] += size
        if self.attending and self.workload.is_cut_each_step:
            sent["x"] += self.rows * z * (x - 1) * 8 * self.sources * (self.sources < 1)
            sent["y"] += self.rows * z * (y - 1) * 8 * self.targets * (self.targets < 1)
        if fused and self.workload.is_cut_each_step:  # A new block's degrees, and the lists of the rows that it wants.
            sent["x"] += self.rows * z * (x - 1) * (4 + 8 * self.sources * (self.sources < 1))
            sent["y"] += self.rows * z * (y - 1) * (8 + 8 * self.targets * (self.targets < 1))
        sent["gradients"] = 2 * 4 * model.parameters * (world - 1) / world * self.workload.training
        return sent

    def attention_traffic(self, layer: Layer, attention: AttentionWidths) -> dict[str, float]:
        """Of the busiest rank. Backward gathers the operands again, and then sums their gradients."""
        (x, y, z), training, wire = self.shape.axes, self.workload.training, self.model.wire_bytes
        queries, sources, outputs = (width * wire for width in (attention.queries, attention.sources, layer.outputs))
        fibre, statistics = self.rows * z * self.head_share(attention), 2 * 4 * attention.heads
        along_y = queries + outputs + statistics + training * (2 * queries + outputs + statistics)
        return {
            "x": fibre * (x - 1) * self.sources * sources * (1 + 2 * training),
            "y": fibre * (y - 1) * self.targets * along_y,
            "z": fibre * (z - 1) / z * (queries + sources + outputs) * (1 + training),
        }

    def fetched_rows(self) -> float:
        """By a general layer, from other ranks."""
        return (self.workload.num_nodes - self.rows) * self.workload.reached(self.shape.replica_size)

    def leaving(self, traffic: dict[str, float], nesting: str) -> float:
        """The bytes that leave a host."""
        cluster, sizes = self.cluster, dict(zip("xyz", self.shape.axes, strict=True))
        hosts = cluster.ranks / cluster.ranks_per_host
        strides = {axis: math.prod(sizes[inner] for inner in nesting.partition(axis)[2]) for axis in nesting}
        # Two levels need the same rows on each rank of a host, which picked rows are not.
        is_whole = {"x": self.sources == 1, "y": self.targets == 1}
        total = 0.0
        for group, size in (sizes | {"replica": self.shape.replica_size}).items():
            near = min(size, max(cluster.ranks_per_host // strides.get(group, 1), 1))
            far = size / near - 1 if cluster.is_hierarchical and is_whole.get(group) else size - near
            total += cluster.ranks_per_host * traffic[group] * far / max(size - 1, 1)
        # A ring leaves each host once, with all of a rank's traffic; two levels send the least that is possible.
        share = (1 - 1 / hosts) / (1 - 1 / cluster.ranks) if cluster.is_hierarchical and hosts > 1 else hosts > 1
        return total + traffic["gradients"] * share

    def communicating(self, traffic: dict[str, float]) -> float:
        (x, y, z), cluster = self.shape.axes, self.cluster
        products = sum(self.passes(layer) for layer in self.sparse)
        leaving = self.leaving(traffic, self.shape.nesting)
        staying = max(sum(traffic.values()) - leaving / cluster.ranks_per_host, 0)
        latency = cluster.latency * products * (x - 1 + y - 1 + 2 * (z - 1))
        return latency + staying / cluster.local_bandwidth + leaving / cluster.bandwidth

    def computing(self) -> float:
        (x, y, z), workload, cluster, size = self.shape.axes, self.workload, self.cluster, self.model.value_bytes
        flops = streamed = seconds = 0.0
        for layer in self.model.layers:
            rows = self.rows * self.live_share(layer)
            flops += 2 * rows * layer.inputs * layer.outputs * layer.weights * (3 if workload.training else 1)
            streamed += rows * layer.outputs * size * (_ROW_PASSES if workload.training else 2)
            if attention := layer.attention:
                # Backward visits each edge by rows and by columns, with half as much arithmetic again.
                edge_bytes = (attention.queries + attention.sources) * size * self.head_share(attention)
                streamed += (4 if workload.training else 1) * self.block_edges * (edge_bytes / 2 + _SOFTMAX_BYTES)
            elif layer.is_fused:
                row_bytes = -(-layer.width // z) * size + _LINE_BYTES
                visits = self.block_edges * (self.live_share(layer) if y * z == 1 else 1)
                streamed += self.passes(layer) * (visits + self.side_rows()) * row_bytes
            else:
                streamed += self.passes(layer) * self.own_edges() * layer.message_width * size * 2 * _EDGE_TENSORS
        if workload.is_cut_each_step:
            scanned = workload.graph_edges * workload.share / x
            seconds += (scanned + _CUT_PASSES * self.block_edges) / cluster.edge_rate
            seconds += min(workload.num_nodes, workload.graph_nodes * (1 / x + 1 / y)) / cluster.node_rate
        return seconds + flops / cluster.flops + streamed / cluster.memory_bandwidth

    def resident(self) -> tuple[float, float]:
        """The bytes of the graph's block with its transpose, and of the features, that samples are cut from."""
        (x, y, _), workload = self.shape.axes, self.workload
        if not self.cluster.has_devices or workload.share == 1:
            return 0, 0
        block = 8 * workload.graph_edges / (x * y) + 12 * workload.graph_nodes * (1 / x + 1 / y)
        return block, 4 * workload.features * workload.graph_nodes / self.shape.replica_size

    def streaming(self, room: float) -> float:
        """The host's seconds for what a device has no room for. They pass beside the step before."""
        (block, features), workload = self.resident(), self.workload
        seconds = workload.graph_edges * workload.share / self.shape.x / _HOST_EDGE_RATE if block > room else 0
        missing = max(0, features - (room if block > room else room - block))
        return seconds + missing * workload.share / _HOST_RATE

    def communicators(self) -> float:
        """One for each set of ranks: each axis, the replica, the replicas, and all."""
        split = frozenset(axis for axis in ("x", "y", "z", "data") if getattr(self.shape, axis) > 1)
        groups = {*(frozenset({axis}) for axis in split), split - {"data"}, split} - {frozenset()}
        return _COMMUNICATOR_BYTES * len(groups) * self.cluster.has_communicators

    def live_share(self, layer: Layer) -> float:
        """From the last graph layer on, only the rows that the loss reads are computed. One rank trims all layers."""
        if (hops := self.workload.hops) and self.shape.replica_size == 1 and not self.general:
            later = itertools.takewhile(lambda other: other is not layer, reversed(self.model.layers))
            return hops[min(sum(other.hops for other in later), len(hops) - 1)]
        is_last = bool(self.sparse) and layer is self.sparse[-1] and layer in self.products
        is_last = is_last and layer.inputs <= layer.outputs
        is_narrowest = all(layer.outputs <= other.outputs for other in self.model.layers)
        is_after = not layer.hops and layer is not self.first and layer.outputs < layer.inputs and is_narrowest
        return self.workload.loss_share if (is_last or is_after) and self.workload.loss_share <= 0.5 else 1

    def side_rows(self) -> float:
        """The rows that a block's two sides have, in slices of the features."""
        x, y, z = self.shape.axes
        return self.rows * z * (x * (self.sources if x > 1 else 1) + y * (self.targets if y > 1 else 1))

    def own_edges(self) -> float:
        return self.workload.num_edges / self.shape.replica_size

    def attention_buffers(self, layer: Layer, attention: AttentionWidths) -> float:
        """The operands along the block's sides, and in training their gradients."""
        (x, y, z), training = self.shape.axes, self.workload.training
        sources = attention.sources * (x * self.sources * (1 + training) if x > 1 else 1)
        gathered = (attention.queries * (1 + training) + layer.outputs) * y * self.targets
        targets = gathered if y > 1 else attention.queries
        return self.rows * z * self.head_share(attention) * (sources + targets)

    def memory(self) -> float:
        (x, y, z), workload, model = self.shape.axes, self.workload, self.model
        widest = max((layer.outputs for layer in model.layers), default=0)
        product = max((layer.width for layer in self.products), default=0)
        general = [layer.message_width for layer in self.general]
        # The next sample is prepared while this one trains.
        batches = 2 if workload.share < 1 else 1
        values = self.rows * (batches * workload.features + 2 * widest)
        # What is exchanged with the other ranks of an axis exists twice more: as it is sent, and as it arrives.
        # Rows that are picked for it take a third copy, outside the pool of buffers.
        axes = (x, self.sources), (y, self.targets)
        exchanged = max((size - 1) * kept * (2 + (kept < 1)) for size, kept in axes) + 3 * (z > 1)
        values += product * (self.side_rows() / z + self.rows * (exchanged - 2))
        values += (2 * self.rows + self.fetched_rows()) * (sum(general) if workload.training else max([0, *general]))
        values += max((self.attention_buffers(*pair) for pair in self.attending), default=0)
        if workload.training:
            values += self.rows * z * sum(self.head_share(a) * (a.queries + a.sources) for _, a in self.attending)
            kept = (self.live_share(layer) * (layer.inputs + layer.outputs) for layer in self.sparse)
            values += self.rows * sum(kept)
            dense = [layer for layer in model.layers if not layer.hops and layer is not self.first]
            values += self.rows * sum(self.live_share(layer) * layer.inputs for layer in dense)
            # A layer that widens feeds an activation, and a norm usually comes before it. Both keep their inputs.
            values += self.rows * sum(layer.inputs + layer.outputs for layer in dense if layer.outputs > layer.inputs)
        block = self.block_edges * (_BLOCK_BYTES if workload.training else _FORWARD_BLOCK_BYTES) * (product > 0)
        block += self.block_edges * _PATTERN_BYTES * bool(self.attending)
        # The ranks along z all hold a block's edge features. Each layer keeps its own, and backward adds a gradient.
        depths = [attention.edge_features for _, attention in self.attending]
        block += 4 * self.block_edges * (max(depths, default=0) + sum(depths) * workload.training)
        block += self.rows * z * (x + y) * _NODE_BYTES * (product > 0 or bool(self.attending))
        chunk = CHUNK_BYTES["device" if self.cluster.has_devices else "cpu"]
        block += self.own_edges() * _INDEX_BYTES * bool(general) + min(self.whole_messages(), 2 * _EDGE_TENSORS * chunk)
        return values * model.value_bytes + block + self.weights()

    def whole_messages(self) -> float:
        """Whether a layer's messages look across edges shows only when it runs."""
        widths = [layer.message_width for layer in self.general]
        kept = _EDGE_TENSORS * max(widths, default=0) + (_EDGE_TENSORS - 1) * sum(widths) * self.workload.training
        return self.own_edges() * kept * self.model.value_bytes

    def weights(self) -> float:
        tables = self.model.in_tables / self.cluster.ranks * (_TABLE_COPIES if self.workload.training else 1)
        copies = _WEIGHT_COPIES if self.workload.training else 1
        return 4 * (tables + self.model.frozen + self.model.parameters * copies)

    def bookkeeping(self) -> float:
        """What an offloaded step holds for each node along its block."""
        x, y, z = self.shape.axes
        return self.rows * z * (x + y) * _NODE_BYTES

    def least_data(self) -> float:
        """Of a module that works on the features and edges without any layer that the planner knows."""
        features = self.rows * self.workload.features * self.model.value_bytes
        return _ROW_PASSES * features + self.own_edges() * _BLOCK_BYTES
