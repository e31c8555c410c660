"""Layers that gathered in 0.1.0 give a resumed run the dropout that it would have drawn then.

As a script under 0.1.0, this writes the checkpoint and the losses that the test reads.
"""

import json
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch_geometric.data import Data

from lightning_scalegnn import ScaleGNNDataModule

FOLDER = Path(__file__).parent.parent / "data" / "release_0.1.0"
CHECKPOINT, LOSSES, RELATION = FOLDER / "typed_layers.ckpt", FOLDER / "typed_layers.json", ("v", "to", "v")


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


@pytest.mark.filterwarnings("ignore")
def test_a_run_of_the_release_draws_as_it_did_however_often_it_is_resumed(tmp_path):
    trainer, first = fit(2, CHECKPOINT)
    trainer.save_checkpoint(tmp_path / "again.ckpt")
    assert first + fit(3, tmp_path / "again.ckpt")[1] == pytest.approx(json.loads(LOSSES.read_text()), rel=1e-4)


@pytest.mark.filterwarnings("error::lightning_scalegnn.tensor.fallback.GatherWarning")
def test_a_new_run_gathers_nothing_when_it_is_resumed(tmp_path):
    fit(1)[0].save_checkpoint(tmp_path / "new.ckpt")
    assert fit(2, tmp_path / "new.ckpt")[1] == pytest.approx(fit(2)[1][1:], rel=1e-5)


if __name__ == "__main__":
    fit(1)[0].save_checkpoint(CHECKPOINT)
    LOSSES.write_text(json.dumps(fit(3, CHECKPOINT)[1]) + "\n")
