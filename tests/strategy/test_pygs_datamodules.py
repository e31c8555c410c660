"""PyG's DataModules subclass `lightning`'s, since this package installs that. `pytorch_lightning` still takes them."""

import lightning
import pytest
import pytorch_lightning
import torch
from torch_geometric.data.lightning import LightningDataset, LightningNodeData

from support import graphs, ranks
from support.trainers import trainer_on


def losses(package, grid, kind):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.linear, self.losses = torch.nn.Linear(graphs.FEATURES, 1), []

        def training_step(self, batch):
            self.losses.append((loss := self.linear(batch.x).square().mean()).item())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    torch.manual_seed(0)
    module, data = Module(), graphs.directed()
    datamodule = LightningDataset([data] * 2) if kind == "graphs" else LightningNodeData(data, loader="full")
    trainer_on(grid, package=package).fit(module, datamodule=datamodule)
    return module.losses


@pytest.mark.parametrize(("kind", "size"), [("graphs", 2), ("nodes", 1)])
def test_both_packages_train_on_them(kind, size):
    [expected] = ranks.run(1, losses, lightning, None, kind)
    assert ranks.run(1, losses, pytorch_lightning, None, kind) == [expected]
    assert ranks.run(size, losses, pytorch_lightning, (size, 1, 1), kind)[0] == pytest.approx(expected, rel=1e-4)
