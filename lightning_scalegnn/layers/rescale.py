"""Makes sums over a sample's neighbours unbiased, or says why it cannot."""

import warnings

from torch import Tensor

from lightning_scalegnn.batch.nodes import NodeLayout
from lightning_scalegnn.layers.edges import Edges
from lightning_scalegnn.sampling.sample import Sample
from lightning_scalegnn.tensor.layout import Layout


def partial_sample(rows: Layout) -> Sample | None:
    """The sample that these rows come from, unless it is the whole graph."""
    nodes = rows.nodes
    return nodes.sample if isinstance(nodes, NodeLayout) and not nodes.sample.is_whole else None


def edge_factor(rows: Layout) -> float | None:
    """(N - 1) / (b - 1), one over the chance that a node's neighbour is in its sample; `None` if not rescaling."""
    sample = partial_sample(rows)
    if sample is None or not sample.rescale:
        return None
    return (sample.graph.num_nodes - 1) / max(sample.num_nodes - 1, 1)


def refuse(layer: str, reason: str) -> ValueError:
    return ValueError(f"`rescale=True` cannot be applied to {layer}: {reason}. Pass `rescale=False`, the default.")


def whole_graph_degrees(edges: Edges, outgoing: bool) -> Tensor:
    """For the nodes of this rank's fibre, the weight of their edges in the whole graph, loops aside."""
    nodes = edges.targets
    assert isinstance(nodes, NodeLayout)
    return nodes.sample.graph.degrees(nodes.partition.fibre, edges.weight_name, outgoing)


def warn_of_plain_sums(layer: str, rows: Layout) -> None:
    sample = partial_sample(rows)
    if sample is not None and rows.grid.world.rank == 0 and layer not in sample.graph.warned_of:
        sample.graph.warned_of.add(layer)
        warnings.warn(
            f"{layer} sums over neighbours without normalising, so on the whole graph, in evaluation, it meets sums "
            f"about {sample.graph.num_nodes / sample.num_nodes:.1f} times larger than on a sample. Pass "
            "`rescale=True` to ScaleGNNDataModule to make them match.",
            stacklevel=2,
        )
