"""The promise, end to end: a real Trainer on real ranks against plain Lightning and PyG."""

import pytest
import torch_geometric.nn as gnn
from torch import nn

from support import graphs
from support.marks import sweep
from support.training import Classifier, Residual, assert_same, on_grid, on_plain_lightning

WEIGHTED = ("x", "edge_index", "edge_weight")
MODULES = {
    "gcn": Classifier,
    "weighted gcn": lambda: Classifier(inputs=WEIGHTED),
    "sage with batch norm": lambda: Classifier(Residual(gnn.SAGEConv, nn.BatchNorm1d)),
}


@pytest.mark.parametrize("loading", [{}, {"batch_size": 30}], ids=["whole graph", "sampled"])
@sweep(MODULES, {(1, 1, 1): MODULES, (1, 3, 1): MODULES, (2, 2, 2): ["sage with batch norm"]})
def test_grids_equal_plain_lightning(grid, name, loading):
    expected = on_plain_lightning(MODULES[name], graphs.directed(), loading)
    assert_same(on_grid(grid, MODULES[name], graphs.directed(), loading), expected)
