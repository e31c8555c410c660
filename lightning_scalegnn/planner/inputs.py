"""What the planner is told: the batches, the model and the machines."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch_geometric.nn as gnn
from torch import nn
from torch.nn.parameter import is_lazy

from lightning_scalegnn.embedding.weight import TableWeight
from lightning_scalegnn.graph import AnyGraph, TypedGraph
from lightning_scalegnn.layers import catalogue
from lightning_scalegnn.layers.lowering import expected_op

_PROBED_NODES = 4096  # Slots are in pseudo-random order, so the first ones are a fair sample.
_UNKNOWN_WIDTH = 64
_MEASURED = ("latency", "bandwidth", "local_bandwidth")


@dataclass(frozen=True)
class Workload:
    """Batches of `num_nodes` uniform nodes of a graph.

    Attributes:
        loss_share: The share of a batch's rows that the loss reads.
        degrees: Of some typical nodes. Without them, edges are taken to fall uniformly.
        is_new: Whether each batch is another graph, as from the user's loader.
        hops: For neighbourhoods, the share of a batch's rows that each hop and those before it have.
        batch_size: For those, the option that sets their size, in seeds or pairs.
        totals: Of a typed batch, all its nodes and edges. The other figures are an average type's.
    """

    graph_nodes: int
    graph_edges: int
    features: int
    num_nodes: int
    loss_share: float = 1.0
    training: bool = True
    degrees: tuple[int, ...] = ()
    is_new: bool = False
    hops: tuple[float, ...] = ()
    batch_size: int | None = None
    totals: tuple[int, int] | None = None

    @classmethod
    def of(
        cls, graph: AnyGraph, num_nodes: int | None = None, training: bool = True, is_new: bool = False
    ) -> "Workload":
        if isinstance(graph, TypedGraph):
            # Each layer works on one edge type, so the planner is shown an average one.
            types, relations = max(len(graph.nodes), 1), max(len(graph.relations), 1)
            values = sum(x.numel() for nodes in graph.nodes.values() if (x := nodes.tensor("x")) is not None)
            sizes = -(-graph.num_nodes // types), graph.num_edges // relations, values // graph.num_nodes
            size, totals = -(-(num_nodes or graph.num_nodes) // types), (graph.num_nodes, graph.num_edges)
            return cls(*sizes, size, 1.0, training, (), is_new, totals=totals)
        x, mask = graph.tensor("x"), graph.tensor("train_mask")
        probed = min(graph.num_nodes, _PROBED_NODES)
        loss_share = 1.0
        if training and mask is not None and mask.shape == (graph.num_nodes,):
            loss_share = float(mask[graph.node_rows(graph.adjacency.indptr.new_tensor(range(probed)))].float().mean())
        degrees = tuple(graph.adjacency.indptr[: probed + 1].diff().tolist())
        features = 0 if x is None else x.numel() // graph.num_nodes
        size = num_nodes or graph.num_nodes
        return cls(graph.num_nodes, graph.num_edges, features, size, loss_share, training, degrees, is_new)

    @classmethod
    def of_hops(
        cls, hop_nodes: Sequence[float], edges: float, features: int, batch_size: int, training: bool
    ) -> "Workload":
        """Neighbourhoods with so many new nodes in each hop, the seeds first."""
        hops, nodes = tuple(np.cumsum(hop_nodes) / sum(hop_nodes)), math.ceil(sum(hop_nodes))
        return cls(nodes, round(edges), features, nodes, hops[0], training, (), True, hops, batch_size)

    def neighbourhoods(self, seeds: int, fan_outs: Sequence[int]) -> "Workload":
        """Of this graph, if all nodes had the mean degree and edges fell uniformly."""
        hop_nodes, edges, degree = [float(seeds)], 0.0, self.graph_edges / self.graph_nodes
        for fan_out in fan_outs:
            drawn = hop_nodes[-1] * (degree if fan_out < 0 else min(degree, fan_out))
            hop_nodes.append((self.graph_nodes - sum(hop_nodes)) * -math.expm1(-drawn / self.graph_nodes))
            edges += drawn
        return self.of_hops(hop_nodes, edges, self.features, seeds, self.training)

    def smaller(self) -> Iterator[tuple[int, "Workload"]]:
        """For each lower power of two as the DataModule's batch size, the largest first."""
        for size in (1 << bits for bits in range((self.batch_size or self.num_nodes).bit_length() - 1, 0, -1)):
            if self.batch_size is None:
                yield size, replace(self, num_nodes=size)
            else:
                nodes, edges = (-(-count * size // self.batch_size) for count in (self.num_nodes, self.graph_edges))
                yield size, replace(self, graph_nodes=nodes, graph_edges=edges, num_nodes=nodes)

    @property
    def batch_totals(self) -> tuple[int, float]:
        return self.totals or (self.num_nodes, self.num_edges)

    @property
    def share(self) -> float:
        return self.num_nodes / self.graph_nodes

    @property
    def num_edges(self) -> float:
        return self.graph_edges * self.share**2

    @property
    def is_cut_each_step(self) -> bool:
        return self.is_new or self.share < 1

    def reached(self, parts: int) -> float:
        """The share of a batch's nodes that have a neighbour in a given one of `parts` parts of it."""
        if not self.degrees:
            return -math.expm1(-self.graph_edges / self.graph_nodes * self.share / parts)
        return 1 - float(np.mean((1 - self.share / parts) ** np.array(self.degrees)))


@dataclass(frozen=True)
class AttentionWidths:
    """The widths of what fused attention reads of an edge and its two ends."""

    heads: int
    queries: int
    sources: int  # keys and values
    edge_features: int


@dataclass(frozen=True)
class Layer:
    inputs: int
    outputs: int
    hops: int = 0  # sparse products; none for a linear layer
    weights: int = 1  # matrices of inputs x outputs
    is_fused: bool = True
    sends_rows: bool = False  # Its messages are its sources' rows, whatever it aggregates them by.
    attention: AttentionWidths | None = None

    @property
    def message_width(self) -> int:
        """Of what a general layer holds for each edge."""
        return self.width if self.sends_rows else self.outputs

    @property
    def width(self) -> int:
        """Of its sparse product, which runs on the narrower side of the weight."""
        return min(self.inputs, self.outputs)


@dataclass(frozen=True)
class Model:
    layers: tuple[Layer, ...]
    parameters: int
    value_bytes: int = 4  # of an activation
    wire_bytes: int = 4  # of one that travels
    frozen: int = 0  # further parameters, which have no gradient and no optimizer state
    in_tables: int = 0  # and those that are split across all ranks, unless they are in slow memory

    @classmethod
    def of(cls, module: nn.Module) -> "Model":
        """As far as the layers tell. What a step does between them is unknown."""
        known = [p for p in module.parameters() if not is_lazy(p) and not isinstance(p, TableWeight)]
        tables = [p.table for p in module.parameters() if isinstance(p, TableWeight)]
        in_tables = sum(table.shape.numel() for table in tables if table.rows.grid.offloader is None)
        trained = sum(p.numel() for p in known if p.requires_grad)
        return cls(tuple(_layers(module)), trained, frozen=sum(p.numel() for p in known) - trained, in_tables=in_tables)

    def with_features(self, features: int) -> "Model":
        """A lazy layer does not know its input yet. The first one reads the features."""
        layers, width = [], features or _UNKNOWN_WIDTH
        for layer in self.layers:
            inputs = layer.inputs or width
            layers.append(replace(layer, inputs=inputs, outputs=(width := layer.outputs or inputs)))
        return replace(self, layers=tuple(layers))


def _layers(module: nn.Module) -> Iterator[Layer]:
    if isinstance(module, gnn.MessagePassing):
        inner = [layer for child in module.children() for layer in _layers(child)]
        inputs = _size(module, "in_channels", "channels") or next((layer.inputs for layer in inner), 0)
        outputs = _size(module, "out_channels", "channels") * (_size(module, "heads") or 1)
        outputs = outputs or next((layer.outputs for layer in reversed(inner)), 0)
        hops, is_fused = _size(module, "K") or 1, expected_op(module) not in (None, "edgewise")
        yield Layer(inputs, outputs, hops, len(inner), is_fused, catalogue.sends_rows(module), _attention(module))
    elif isinstance(module, nn.Linear | gnn.Linear):
        yield Layer(_size(module, "in_features", "in_channels"), _size(module, "out_features", "out_channels"))
    else:
        for child in module.children():
            yield from _layers(child)


def _attention(layer: gnn.MessagePassing) -> AttentionWidths | None:
    if (stock := catalogue.attention_class(layer)) is None:
        return None
    heads, width = layer.heads, layer.heads * layer.out_channels
    widths = {
        gnn.GATConv: (heads, heads + width),
        gnn.GATv2Conv: (width, width),
        gnn.TransformerConv: (width, 2 * width),
    }
    return AttentionWidths(heads, *widths[stock], _size(layer, "edge_dim"))


def _size(layer: nn.Module, *names: str) -> int:
    """0 where it is unknown."""
    sizes = (getattr(layer, name, None) for name in names)
    return next((size for size in sizes if isinstance(size, int) and size > 0), 0)


@dataclass(frozen=True)
class Cluster:
    """Rates are in bytes, or operations, a second.

    Attributes:
        memory: What one rank may use.
        bandwidth: Of a host's link, in each direction. Its ranks share it.
        local_bandwidth: At which one rank sends to others of its host.
        latency: Of one message.
        flops: Of one rank's dense products.
        memory_bandwidth: At which one rank streams rows.
        edge_rate: Edges that one rank scans when it cuts a sample.
        node_rate: Nodes that one rank draws or tests when it samples.
        budget: The user's `memory_budget`.
        is_hierarchical: Whether collectives across hosts run in two levels.
        has_devices: Whether the ranks compute on accelerators.
        has_communicators: Whether each group takes some of their memory, as under NCCL.
    """

    ranks: int
    ranks_per_host: int
    memory: float
    bandwidth: float
    local_bandwidth: float
    latency: float
    flops: float
    memory_bandwidth: float
    edge_rate: float
    node_rate: float = 6e7
    budget: float = math.inf
    is_hierarchical: bool = False
    has_devices: bool = False
    has_communicators: bool = False

    @classmethod
    def of(cls, device: str, ranks: int, ranks_per_host: int, memory: float, cores: int = 1) -> "Cluster":
        """With the default rates for `"cpu"` ranks of `cores` cores each, or for GPUs."""
        if device == "cpu":
            return cls(ranks, ranks_per_host, memory, 1.25e9, 2.5e9, 1e-4, 9e10 * cores, 1e10 * cores, 4e8 * cores)
        rates = 25e9, 100e9, 1e-5, 1.6e13, 1.3e12, 1e10, 2e9
        return cls(ranks, ranks_per_host, memory, *rates, has_devices=True, has_communicators=True)


def read_rates(path: str) -> dict[str, float]:
    """What `scalegnn doctor --output` measured, as arguments of `Cluster`."""
    try:
        rates = json.loads(Path(path).expanduser().read_text(encoding="utf-8-sig"))
        if not all(name in _MEASURED and 0 < rate < math.inf for name, rate in rates.items()):
            raise ValueError(f"it must hold only {_MEASURED}, each above zero")
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} is not a file of rates ({error}). Write one with `scalegnn doctor --output`."
        ) from None
    return rates
