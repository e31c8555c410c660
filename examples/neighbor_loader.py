"""A module written for `NeighborLoader`, which scores the first `batch.batch_size` rows.

Lines marked `# ScaleGNN` are all that differs from plain Lightning with `LightningNodeData(loader="neighbor")`.

python examples/neighbor_loader.py [graph.npz] [--devices 4] [--epochs 10]
"""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from torch_geometric.nn.models import GraphSAGE

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy, datasets  # ScaleGNN


class Classifier(L.LightningModule):
    def __init__(self, num_features, num_classes):
        super().__init__()
        self.gnn = GraphSAGE(num_features, 64, num_layers=2, out_channels=num_classes, dropout=0.3)

    def seeds(self, batch):
        return self.gnn(batch.x, batch.edge_index)[: batch.batch_size], batch.y[: batch.batch_size]

    def training_step(self, batch, _):
        return F.cross_entropy(*self.seeds(batch))

    def score(self, batch, name):
        out, y = self.seeds(batch)
        self.log(name, (out.argmax(dim=-1) == y).float().mean(), prog_bar=True, batch_size=batch.batch_size)

    def validation_step(self, batch, _):
        self.score(batch, "val_acc")

    def test_step(self, batch, _):
        self.score(batch, "test_acc")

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
    datamodule = ScaleGNNDataModule(data, batch_size=256, num_neighbors=[10, 10])  # ScaleGNN
    trainer = L.Trainer(
        strategy=ScaleGNNStrategy(data_parallel=args.devices),  # ScaleGNN
        devices=args.devices,
        max_epochs=args.epochs,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(module, datamodule=datamodule)
    return trainer.test(module, datamodule=datamodule)[0]


if __name__ == "__main__":
    main()
