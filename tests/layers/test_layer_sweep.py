"""No PyG layer may give a wrong answer, and the docs say how each one runs."""

import pytest
import torch_geometric.nn as gnn

from support import graphs
from support.cases import layer_sweep
from support.cases.layer_sweep import CASES, LAYERS, NEED_ADD_ONS
from support.marks import long


def test_the_sweep_covers_every_layer():
    assert sorted([*LAYERS, *NEED_ADD_ONS, "MessagePassing"]) == sorted(gnn.conv.__all__)


@pytest.mark.parametrize("name", NEED_ADD_ONS)
def test_layers_that_are_left_out_do_not_run_in_plain_pyg(name):
    data = graphs.directed()
    with pytest.raises(ImportError):
        getattr(gnn, name)(*NEED_ADD_ONS[name]())(data.x, data.edge_index)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("axes", [(1, 1, 1), (2, 1, 1), *long((2, 2, 2), (3, 1, 1))])
def test_layer_equals_pyg_on_the_same_tier_on_every_grid(name, axes):
    assert CASES.result(name, axes) == CASES.result(name, (1, 1, 1))


def test_at_least_45_layers_gather_nothing():
    assert sum(CASES.result(name, (2, 1, 1))[0] != "gathers" for name in LAYERS) >= 45


def test_the_table_in_the_docs_is_the_sweeps():
    assert layer_sweep.table((2, 1, 1)) in layer_sweep.DOC.read_text(), (
        "run `python -m support.cases.layer_sweep` in `tests`"
    )
