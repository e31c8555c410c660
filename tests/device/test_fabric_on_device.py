"""A plain loop on the simulated device has the numbers that it has on the host."""

import lightning as L
import pytest
import torch
from torch.testing import assert_close

from lightning_scalegnn import NeighborLoader, ScaleGNNFabricStrategy
from lightning_scalegnn.embedding.weight import TableWeight
from support import graphs, loops, simulated_ranks
from support.marks import needs_triton

pytestmark = [needs_triton, pytest.mark.long]


def train(is_simulated, replicas, path):
    from support import simulated_device

    accelerator = simulated_device.SimulatedAccelerator() if is_simulated else "cpu"
    fabric = L.Fabric(accelerator=accelerator, devices=2, strategy=ScaleGNNFabricStrategy(data_parallel=replicas))
    fabric.launch()
    model = fabric.setup_module(loops.built(table=True, dropout=0.5)[0])  # Moving it there gives it new parameters.
    optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    loader = fabric.setup_dataloaders(NeighborLoader(graphs.directed(), [3, 3], batch_size=20, shuffle=True))
    losses = [loops.step(fabric, model, optimizer, batch) for batch in loader]
    assert isinstance(model.table.weight, TableWeight) and model.table.weight.device == fabric.device
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    fabric.save(path, state)
    fabric.load(path, state)
    losses += [loops.step(fabric, model, optimizer, batch) for batch in fabric.setup_dataloaders(loops.small_graphs(2))]
    model.eval()
    with torch.no_grad():
        scores = loops.scores_of(model, fabric.strategy.batch_to_device(loops.whole_graph()))
    assert scores.device == fabric.device
    found = torch.tensor(losses), torch.tensor(scores.tolist())
    fabric.strategy.teardown()
    return found


@pytest.mark.parametrize("replicas", [1, 2])
def test_training_checkpoints_and_scores(replicas, tmp_path):
    expected = simulated_ranks.run(2, train, False, replicas, tmp_path / "host.ckpt")
    got = simulated_ranks.run(2, train, True, replicas, tmp_path / "device.ckpt", triton=False)
    assert_close(got, expected, **loops.CLOSE)
