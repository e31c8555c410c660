"""Chooses a grid from a cost model. The choice changes the speed, never the result."""

from dataclasses import dataclass

from torch import nn

from lightning_scalegnn.comm.grid import GridShape, factorisations
from lightning_scalegnn.layers.adapt import layers_of


@dataclass(frozen=True)
class Workload:
    num_nodes: int  # in a batch
    num_edges: float
    scanned_edges: float = 0  # that end in a sample's nodes, all of which are read to cut it; 0 if it is cut once


@dataclass(frozen=True)
class Machine:
    """Rough costs in nanoseconds. Only their ratios matter."""

    byte_sent: float
    message: float
    edge_visit: float  # paid in full by a narrow slice too
    edge_value: float
    edge_cut: float


CPU = Machine(byte_sent=0.5, message=50e3, edge_visit=2.0, edge_value=0.1, edge_cut=2.0)
GPU = Machine(byte_sent=0.02, message=10e3, edge_visit=0.05, edge_value=0.003, edge_cut=2.0)

# Each edge of a block is copied, normalised and transposed, besides being cut.
_PASSES_OVER_BLOCK = 3


def values_sent(shape: GridShape, num_nodes: int, width: int) -> float:
    """What a rank sends for one product, forward and backward together."""
    x, y, z = shape.axes
    return (2 * (x - 1) + 2 * (y - 1) + 4 * (z - 1) / z) * num_nodes * width / shape.replica_size


def step_cost(shape: GridShape, workload: Workload, widths: list[int], machine: Machine) -> float:
    """The part of a step's time that depends on the grid, on its slowest rank."""
    x, y, z = shape.axes
    block_edges = workload.num_edges / (x * y)
    # A whole graph's block is built only once, but it is the largest thing that a rank holds, so it counts too.
    cost = machine.edge_cut * (workload.scanned_edges / x + _PASSES_OVER_BLOCK * block_edges)
    for width in widths:
        widest_slice = -(-width // z)
        cost += 2 * block_edges * (machine.edge_visit + machine.edge_value * widest_slice)
        cost += 4 * machine.byte_sent * values_sent(shape, workload.num_nodes, widest_slice * z)
        cost += machine.message * (2 * (x - 1) + 2 * (y - 1) + 4 * (z - 1))
    return cost


def choose_grid(ranks: int, replicas: int, workload: Workload, widths: list[int], machine: Machine) -> GridShape:
    shapes = [GridShape(*axes, replicas) for axes in reversed(factorisations(ranks // replicas))]
    return min(shapes, key=lambda shape: step_cost(shape, workload, widths, machine))


def product_widths(module: nn.Module) -> list[int]:
    """The width of each layer's product, as far as the layers tell."""
    widths = []
    for layer in layers_of(module).values():
        sizes = [getattr(layer, name, None) for name in ("in_channels", "out_channels", "channels")]
        known = [size for size in sizes if isinstance(size, int) and size > 0]
        widths += [min(known, default=64)] * max(getattr(layer, "K", 1), 1)
    return widths
