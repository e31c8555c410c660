"""A checkpoint of 0.1.0, in which these layers gathered, resumes with them sharded. It is from `fit(1)`."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch_geometric.data import Data

from lightning_scalegnn import ScaleGNNDataModule
from support import DATA

CHECKPOINT = DATA / "release_0.1.0" / "typed_layers.ckpt"
RELATION = ("v", "to", "v")


class Typed(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear, self.hgt = gnn.HeteroLinear(2, 2, 2), gnn.HGTConv(2, 3, (["v"], [RELATION]))
        self.gps, self.losses = gnn.GPSConv(2, None, dropout=0.5, norm=None), []

    def training_step(self, batch):
        x, graph = batch.x, batch.y
        outs = self.linear(x, graph), self.hgt({"v": x}, {RELATION: batch.edge_index})["v"], self.gps(x, None, graph)
        loss = sum(F.dropout(out, 0.5).square().mean() for out in outs)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(epochs, resumed=None):
    torch.manual_seed(0)
    data, module = Data(torch.randn(12, 2), torch.randint(12, (2, 30)), y=torch.arange(12) // 7), Typed()
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = L.Trainer(strategy="scalegnn", accelerator="cpu", devices=1, max_epochs=epochs, **quiet)
    trainer.fit(module, datamodule=ScaleGNNDataModule(data), ckpt_path=resumed)
    return trainer, module.losses


@pytest.mark.filterwarnings("error::lightning_scalegnn.tensor.fallback.GatherWarning")
def test_a_run_of_the_release_goes_on_from_its_weights_and_gathers_nothing():
    trainer, losses = fit(1, CHECKPOINT)
    assert losses == []
    torch.testing.assert_close(trainer.lightning_module.state_dict(), torch.load(CHECKPOINT)["state_dict"])
    trainer, losses = fit(3, CHECKPOINT)
    assert len(losses) == 2 and trainer.global_step == 3


@pytest.mark.filterwarnings("error::lightning_scalegnn.tensor.fallback.GatherWarning")
def test_a_new_run_gathers_nothing_when_it_is_resumed(tmp_path):
    fit(1)[0].save_checkpoint(tmp_path / "new.ckpt")
    assert fit(2, tmp_path / "new.ckpt")[1] == pytest.approx(fit(2)[1][1:], rel=1e-5)
