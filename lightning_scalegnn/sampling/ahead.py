"""Does at once what nearly every step would ask of a batch, so that a thread can do it beside the step before."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from lightning_scalegnn.graph import Kind, NodeKey, StoreKey
from lightning_scalegnn.sampling.local_batch import GridRank, LocalBatch, LocalNodes, NodeValues, Pairs
from lightning_scalegnn.sampling.subgraph import LocalSubgraph

FEATURES = "x"


def read_ahead(local: LocalBatch, rank: GridRank, masks: Mapping[NodeKey, NodeValues] | None = None) -> LocalBatch:
    """The same batch with its blocks and pairs cut, and its features and masks read.

    Args:
        masks: Each type's, if a device has counted them together with the sample's other sizes.
    """
    made = list(local.on_device)
    for subgraph in local.edges.values():
        if subgraph.is_on_device:
            continue
        if rank.residence is None:
            subgraph.cut_ahead()
        else:
            made += subgraph.upload_block(rank.device)

    is_alone_on_host = rank.axes == (1, 1, 1) and rank.device.type == "cpu"
    ahead = {}
    for node_type, nodes in local.nodes.items():
        counted = counted_masks(nodes, local.seeds, is_alone_on_host) if masks is None else masks[node_type]
        tensors = {**counted.tensors, **_features(nodes)}
        ahead[node_type] = NodeValues(tensors, counted.mask_counts)
        keys = nodes.partition.own_keys()
        if rank.residence is not None:
            made += [tensor for tensor in (keys, *tensors.values()) if not tensor.is_cpu]

    cut_pairs: dict[tuple[StoreKey, Pairs], LocalSubgraph] = {}
    for (edge_type, _), pairs in local.pairs.items():
        cut_pairs[edge_type, pairs] = local.subgraph_of(edge_type, pairs)
        _ = cut_pairs[edge_type, pairs].own_edges
    return replace(local, ahead=ahead, cut_pairs=cut_pairs, on_device=made)


def counted_masks(nodes: LocalNodes, seeds: str | None, is_alone_on_host: bool) -> NodeValues:
    """The split masks of these nodes, with their counts. Indexing by one then needs no collective, and no wait.

    Args:
        seeds: The name of the mask whose nodes come first, if any do.
        is_alone_on_host: Whether there is nothing to wait for. Then only that mask is read, for `batch_size`.
    """
    if is_alone_on_host and seeds is None:
        return NodeValues({}, {})
    masks = {name: nodes.values(name) for name in nodes.split_masks if name == seeds or not is_alone_on_host}
    return NodeValues(masks, {name: int(mask.count_nonzero()) for name, mask in masks.items()})


def _features(nodes: LocalNodes) -> dict[str, Tensor]:
    attribute = nodes.graph.attributes.get(FEATURES)
    if attribute is None or attribute.kind is not Kind.NODE or not isinstance(attribute.value, Tensor):
        return {}
    return {FEATURES: nodes.values(FEATURES)}
