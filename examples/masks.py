"""A GCN that picks its nodes with masks. Lines marked `# ScaleGNN` are all that differs from plain Lightning.

python examples/masks.py [graph.npz] [--devices 4] [--epochs 10]
"""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from torch_geometric.nn.models import GCN
from torchmetrics.classification import MulticlassAccuracy

from lightning_scalegnn import ScaleGNNDataModule, datasets  # ScaleGNN


class Classifier(L.LightningModule):
    def __init__(self, num_features, num_classes):
        super().__init__()
        self.gnn = GCN(num_features, 64, num_layers=2, out_channels=num_classes, dropout=0.3)
        self.val_acc = MulticlassAccuracy(num_classes, average="micro", validate_args=False)
        self.test_acc = self.val_acc.clone()

    def forward(self, batch):
        return self.gnn(batch.x, batch.edge_index)

    def training_step(self, batch, _):
        return F.cross_entropy(self(batch)[batch.train_mask], batch.y[batch.train_mask])

    def validation_step(self, batch, _):
        self.val_acc.update(self(batch)[batch.val_mask], batch.y[batch.val_mask])
        self.log("val_acc", self.val_acc, prog_bar=True)

    def test_step(self, batch, _):
        self.test_acc.update(self(batch)[batch.test_mask], batch.y[batch.test_mask])
        self.log("test_acc", self.test_acc)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main(args=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("path", nargs="?", help="a .npz graph (default: a synthetic one)")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args(args)
    data = datasets.read_npz(args.path) if args.path else datasets.synthetic()

    L.seed_everything(0)
    module = Classifier(data.num_features, int(data.y.max()) + 1)
    datamodule = ScaleGNNDataModule(data, batch_size=data.num_nodes // 4)  # ScaleGNN
    trainer = L.Trainer(
        strategy="scalegnn",  # ScaleGNN
        devices=args.devices,
        max_epochs=args.epochs,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(module, datamodule=datamodule)
    return trainer.test(module, datamodule=datamodule)[0]


if __name__ == "__main__":
    main()
