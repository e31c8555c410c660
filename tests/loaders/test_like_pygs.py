"""For each argument, a batch has what that of PyG's real loader has.

Set `PYG_LIB_PYTHON` to an interpreter that has `pyg-lib` and `torch-sparse`, such as that of the benchmarks' peers.
"""

import os
import subprocess

import pytest
import torch

import lightning_scalegnn
from support import graphs, loader_cases


def with_times(data):
    """No two edges have one time, or the same ends in any order. That leaves PyG no choice among them."""
    generator = torch.Generator().manual_seed(0)
    for store in data.node_stores:
        store.born = 1000 + torch.randint(200, (store.num_nodes,), generator=generator)
    for store in data.edge_stores:
        if store._key is None:
            ends = store.edge_index.sort(0).values.unique(dim=1)
            store.edge_index = ends.where(torch.rand(ends.size(1), generator=generator) < 0.5, ends.flip(0))
        else:
            store.edge_index = store.edge_index.unique(dim=1)
        count = store.edge_index.size(1)
        store.edge_index = store.edge_index[:, torch.randperm(count, generator=generator)]
        store.edge_seen = 900 + torch.randperm(450, generator=generator)[:count]
        store.edge_weight = 0.1 + torch.rand(count, generator=generator)
        del store["edge_attr"]
    return data.contiguous()


@pytest.mark.long
@pytest.mark.skipif("PYG_LIB_PYTHON" not in os.environ, reason="needs an interpreter with pyg-lib")
def test_batches_are_those_of_pygs_loaders(tmp_path):
    both = [with_times(graphs.directed()), with_times(graphs.shop())]
    torch.save([data.to_dict() for data in both], tmp_path / "graphs.pt")
    script = f"import runpy; runpy.run_path({loader_cases.__file__!r}, run_name='__main__')"
    subprocess.run([os.environ["PYG_LIB_PYTHON"], "-Wignore", "-c", script, tmp_path], check=True, env={}, timeout=300)
    differences = set()
    for data, expected in zip(both, torch.load(tmp_path / "results.pt"), strict=True):
        for name, batches in loader_cases.results(lightning_scalegnn, data).items():
            for ours, theirs in zip(batches, expected[name], strict=True):
                differences |= {(name, key) for key in ours | theirs if ours.get(key) != theirs.get(key)}
    assert not differences
