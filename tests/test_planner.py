import pytest
import torch_geometric.nn as gnn

from lightning_scalegnn.planner import CPU, GPU, Workload, choose_grid, product_widths


@pytest.mark.parametrize("machine", [CPU, GPU])
@pytest.mark.parametrize(("ranks", "replicas"), [(1, 1), (7, 1), (12, 3), (2048, 16)])
def test_the_grid_uses_every_rank(machine, ranks, replicas):
    shape = choose_grid(ranks, replicas, Workload(10**6, 10**7, 4 * 10**7), [128, 128], machine)
    assert (shape.replica_size * shape.data, shape.data) == (ranks, replicas)


def test_traffic_splits_wide_features_of_a_sparse_graph():
    assert choose_grid(8, 1, Workload(10**6, 2 * 10**6), [1024], CPU).axes == (1, 1, 8)


def test_many_edges_and_narrow_features_split_the_adjacency():
    assert choose_grid(8, 1, Workload(10**5, 10**8), [4], CPU).z == 1


def test_the_cost_of_cutting_a_sample_favours_x_over_y():
    shape = choose_grid(2, 1, Workload(10**5, 10**6, 10**8), [64], CPU)
    assert shape.axes == (2, 1, 1)


def test_a_product_is_as_wide_as_its_layers_narrower_side():
    assert product_widths(gnn.GCN(100, 256, 3, 47)) == [100, 256, 47]
