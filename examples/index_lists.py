"""GraphSAGE in OGB's style: index lists, labels of shape [N, 1], `pytorch_lightning`, `.item()` and scikit-learn.

Lines marked `# ScaleGNN` are all that differs from plain Lightning. The lists name nodes of the whole graph, so
the module trains on all of it in each step.

python examples/index_lists.py [graph.npz] [--devices 4] [--epochs 30]
"""

import argparse

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from sklearn.metrics import accuracy_score, f1_score
from torch_geometric.nn import SAGEConv

from lightning_scalegnn import ScaleGNNDataModule, datasets  # ScaleGNN


class Classifier(pl.LightningModule):
    def __init__(self, num_features, num_classes, split_idx):
        super().__init__()
        self.split_idx = split_idx
        self.conv1, self.conv2 = SAGEConv(num_features, 64), SAGEConv(64, num_classes)
        self.norm = torch.nn.BatchNorm1d(64)

    def forward(self, batch):
        x = F.dropout(self.norm(self.conv1(batch.x, batch.edge_index)).relu(), 0.5, self.training)
        return self.conv2(x, batch.edge_index).log_softmax(dim=-1)

    def training_step(self, batch, _):
        train_idx = self.split_idx["train"]
        loss = F.nll_loss(self(batch)[train_idx], batch.y.squeeze(1)[train_idx])
        self.log("loss", loss.item(), prog_bar=True, batch_size=len(train_idx))
        return loss

    def evaluate(self, batch, split):
        idx = self.split_idx[split]
        y_true, y_pred = batch.y[idx].cpu().numpy(), self(batch).argmax(dim=-1, keepdim=True)[idx].cpu().numpy()
        self.log(f"{split}_acc", accuracy_score(y_true, y_pred), prog_bar=True, batch_size=len(idx))
        self.log(f"{split}_f1", f1_score(y_true, y_pred, average="macro"), batch_size=len(idx))

    def validation_step(self, batch, _):
        self.evaluate(batch, "valid")

    def test_step(self, batch, _):
        self.evaluate(batch, "test")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main(args=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("path", nargs="?", help="a .npz graph (default: a synthetic one)")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=30)
    args = parser.parse_args(args)
    data = datasets.read_npz(args.path) if args.path else datasets.synthetic()
    # The form in which OGB gives a data set and its `get_idx_split()`.
    data.y = data.y.view(-1, 1)
    masks = {"train": "train_mask", "valid": "val_mask", "test": "test_mask"}
    split_idx = {split: data.pop(mask).nonzero().view(-1) for split, mask in masks.items()}

    pl.seed_everything(0)
    module = Classifier(data.num_features, int(data.y.max()) + 1, split_idx)
    datamodule = ScaleGNNDataModule(data)  # ScaleGNN
    trainer = pl.Trainer(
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
