"""Makes sums over a sample's neighbours unbiased, or says why it cannot."""

from torch import Tensor

from lightning_scalegnn.batch.nodes import NodeLayout
from lightning_scalegnn.layers.edges import Edges, origin
from lightning_scalegnn.tensor import Layout


def _sampled_nodes(rows: Layout) -> NodeLayout | None:
    """The nodes that these rows come from, unless they are the whole graph's."""
    nodes = rows.nodes
    return nodes if isinstance(nodes, NodeLayout) and nodes.partition.subset is not None else None


def edge_factor(rows: Layout) -> float | None:
    """(N - 1) / (b - 1), one over the chance that a node's neighbour is in its sample; `None` if not rescaling."""
    nodes = _sampled_nodes(rows)
    if nodes is None or not nodes.rescale:
        return None
    return (nodes.graph.num_nodes - 1) / max(nodes.length - 1, 1)


def refuse(layer: str, reason: str) -> ValueError:
    return ValueError(f"`rescale=True` cannot be applied to {layer}: {reason}. Pass `rescale=False`, the default.")


def whole_graph_degrees(edges: Edges, outgoing: bool) -> Tensor:
    """For the nodes of this rank's fibre, the weight of their edges in the whole graph, loops aside."""
    own = origin(edges.edge_index)
    assert own is not None
    return own.subgraph.whole_degrees(edges.weight_name, outgoing)
