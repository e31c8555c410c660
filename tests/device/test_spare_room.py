"""A device draws a hop into the room that its bound gives. A batch must not keep what it has left unused."""

import math
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Data

from lightning_scalegnn import ScaleGNNDataModule
from lightning_scalegnn.sampling import GridRank, Residence, device_expansion
from support import simulated_ranks
from support.marks import needs_triton

pytestmark = needs_triton
NODES = 200_000
SEEDS = 8


def ring_and_hub():
    """Each node has one neighbour, but for the last, which no seed reaches. It makes every bound loose."""
    ids = torch.arange(NODES)
    ring = torch.stack([ids[1:], ids[:-1]])
    spokes = torch.stack([ids[:50_000], torch.full((50_000,), NODES - 1)])
    return Data(x=torch.zeros(NODES, 1), edge_index=torch.cat([ring, spokes], 1))


def drawn(fan_outs):
    """The bytes that a batch keeps on the device, and the places of each of its hops."""
    from support.simulated_device import DEVICE

    options = {"num_neighbors": fan_outs, "input_train_nodes": torch.arange(SEEDS) * 10}
    sampler = ScaleGNNDataModule(ring_and_hub(), SEEDS, **options).train_dataloader().source
    rank = GridRank(device=DEVICE, reads_ahead=True, residence=Residence(DEVICE, math.inf))
    with mock.patch.object(device_expansion, "grow", wraps=device_expansion.grow) as grow:
        local = sampler.local_batch(0, 0, 0, rank)
    expected = sampler.local_batch(0, 0, 0, GridRank())
    assert_close(local.nodes[None].partition.own_ids.cpu(), expected.nodes[None].partition.own_ids)
    assert_close(local.edges[None].own_edges.edge_index.cpu(), expected.edges[None].own_edges.edge_index)
    assert_close(local.edges[None].own_edge_ids().cpu(), expected.edges[None].own_edge_ids())
    kept = sum(tensor.untyped_storage().nbytes() for tensor in local.on_device)
    return kept, [len(call.args[2].entries) for call in grow.call_args_list]


@pytest.mark.parametrize("fan_outs", [[-1, -1], [200, 200]])
def test_a_batch_of_a_few_edges_keeps_little_memory(fan_outs):
    [(kept, _)] = simulated_ranks.run(1, drawn, fan_outs, triton=False)
    assert kept < 4096


def test_all_of_the_seeds_neighbours_get_just_their_room():
    [(_, rooms)] = simulated_ranks.run(1, drawn, [-1, 3], triton=False)
    assert rooms == [SEEDS, 3 * SEEDS]
