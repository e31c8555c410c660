"""A small batch of neighbourhoods, which one call of a kernel draws, is the batch that the general code draws."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import Data

from lightning_scalegnn.graph.in_memory import MemoryGraph
from lightning_scalegnn.sampling.expansion import Expansion, Neighbourhood, SmallExpansion
from lightning_scalegnn.sampling.relations import Relation
from lightning_scalegnn.sampling.seeds import Seeds


def described(expansion):
    matrix, entries, hop_sizes, _ = expansion.edges(None)
    nodes = expansion.nodes[None]
    return [nodes.names, matrix.indptr, matrix.indices, entries], [nodes.hop_sizes, hop_sizes, matrix.shape]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.integers(1, 60),
    st.sampled_from([0, 20, 400, 20_000]),  # The last makes hubs, and most edges repeat.
    st.lists(st.sampled_from([-1, 0, 1, 2, 5, 600]), min_size=1, max_size=3),
    st.booleans(),
    st.integers(0, 2**64 - 1),
)
def test_it_has_the_same_nodes_and_edges_in_the_same_order(num_nodes, num_edges, fan_outs, is_shared, key):
    generator = torch.Generator().manual_seed(key)
    edge_index = (torch.rand(2, num_edges, generator=generator) ** 3 * num_nodes).long()
    # Each has its own graph, which remembers the rows that were searched for repeats.
    small, general = (MemoryGraph(Data(torch.zeros(num_nodes, 1), edge_index)) for _ in range(2))
    shape = Neighbourhood({None: tuple(fan_outs)}, len(fan_outs), is_shared)
    relations = {None: Relation.of(general, None, None, None)}
    for count in (1 + key % 7, 3):
        slots = torch.randperm(num_nodes, generator=generator)[:count]
        seeds = Seeds({None: slots}, None, {}, len(slots))
        tensors, sizes = described(SmallExpansion(small, shape, seeds, key))
        expected = described(Expansion({None: num_nodes}, relations, shape, seeds, {}, key))
        torch.testing.assert_close(tensors, expected[0])
        assert sizes == expected[1]
