"""PyG's real loaders pass the checks that this package's batches pass, and have the same attributes.

Set `PYG_LIB_PYTHON` to an interpreter that has `pyg-lib`, such as that of the benchmarks' peers.
"""

import os
import subprocess

import pytest
import torch

from lightning_scalegnn import ScaleGNNDataModule
from support import ROOT
from support.jobs import SCRIPTS
from support.neighbourhoods import timed, timed_shop

SHAPES = [{}, {"disjoint": True}, {"time_attr": "born"}]
PAIRS = [{"neg_sampling": mode, "neg_amount": 2} for mode in (None, "binary", "triplet")]
EDGES = [{"time_attr": "edge_seen", "temporal_strategy": "last"}]
CASES = SHAPES + [shape | pairs for shape in SHAPES + EDGES for pairs in PAIRS]


def form(batch):
    return [
        {name: str(getattr(value, "dtype", type(value))) for name, value in store.items()} for store in batch.stores
    ]


@pytest.mark.long
@pytest.mark.skipif("PYG_LIB_PYTHON" not in os.environ, reason="needs an interpreter with pyg-lib")
@pytest.mark.parametrize("graph", [timed, timed_shop])
def test_batches_have_the_form_of_pygs(graph, tmp_path):
    data = graph().contiguous()
    for store in data.edge_stores:
        for name in [name for name in store if "stars" in name or name.startswith(("val_edge", "test_edge"))]:
            del store[name]
    cases = [options | {"num_neighbors": [3, 2], "batch_size": 6} for options in CASES]
    torch.save((data.to_dict(), cases), tmp_path / "cases.pt")
    command = [os.environ["PYG_LIB_PYTHON"], SCRIPTS / "pygs_loaders.py", tmp_path]
    subprocess.run(command, check=True, env={"PYTHONPATH": str(ROOT / "tests/support")}, timeout=300)
    for options, expected in zip(cases, torch.load(tmp_path / "forms.pt"), strict=True):
        given = {"edge_batch_size": 6} if "neg_sampling" in options else {}
        got = form(next(iter(ScaleGNNDataModule(data, **options, **given).train_dataloader())))
        if "time_attr" not in options:  # Here the pairs' attributes follow them unasked.
            got = [{name: kind for name, kind in store.items() if name != "edge_label_time"} for store in got]
        if not given:  # PyG leaves the graph's pairs in a batch of nodes, with ids that no longer apply.
            expected = [{name: kind for name, kind in store.items() if "edge_label" not in name} for store in expected]
        assert [set(a.items()) ^ set(b.items()) for a, b in zip(got, expected, strict=True)] == [set()] * len(got), (
            options
        )
