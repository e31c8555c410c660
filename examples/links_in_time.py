"""Which film will a user rate next? A typed link predictor that sees only the ratings before each pair.

python examples/links_in_time.py [FOLDER] [--devices 2] [--epochs 3]

The folder holds `<its name>.npz` with `num_users`, `num_items`, `edge_index`, `val_edge_index` and `test_edge_index`;
and `attributes.npz` with `item_x`, `edge_time`, `val_edge_time` and `test_edge_time`, in seconds.
"""

import argparse
from pathlib import Path

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.data import HeteroData
from torch_geometric.nn import HeteroConv, TransformerConv
from torchmetrics.classification import BinaryAUROC
from torchmetrics.functional.classification import binary_auroc

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy

RATES, RATED_BY = ("user", "rates", "item"), ("item", "rated_by", "user")
PREFIXES, WIDTH = ("", "val_", "test_"), 32
AGES = 4.0 ** torch.arange(4, 14)  # seconds, from minutes to years


class NextRating(L.LightningModule):
    def __init__(self, item_features):
        super().__init__()
        self.first = nn.ModuleDict({"user": nn.Linear(1, WIDTH), "item": nn.Linear(item_features, WIDTH)})
        self.convs = nn.ModuleList(
            HeteroConv({kind: TransformerConv(WIDTH, WIDTH // 4, 4, edge_dim=len(AGES)) for kind in (RATES, RATED_BY)})
            for _ in range(2)
        )
        self.last = nn.Sequential(nn.Linear(3 * WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))
        self.auroc = nn.ModuleDict({split: BinaryAUROC(validate_args=False) for split in ("val", "test")})

    def forward(self, batch, pair_times):
        recency = {}
        for kind, edges in batch.edge_items():
            age = pair_times[batch[kind[2]].batch][edges.edge_index[1]] - edges.time
            recency[kind] = torch.exp(-age[:, None] / AGES.to(self.device))
        x = {kind: self.first[kind](rows) for kind, rows in batch.x_dict.items()}
        for conv in self.convs:
            x = {kind: rows.relu() for kind, rows in conv(x, batch.edge_index_dict, edge_attr_dict=recency).items()}
        return x["user"], x["item"]

    def scores(self, users, items):
        return self.last(torch.cat([users, items, users * items], 1))[:, 0]

    def training_step(self, batch, _):
        users, items = self(batch, batch["user"].seed_time)
        users, rated = users[batch["user"].src_index], batch["item"]
        right, wrong = (self.scores(users, items[index]) for index in (rated.dst_pos_index, rated.dst_neg_index))
        return F.softplus(wrong - right).mean() + F.softplus(-right).mean() + F.softplus(wrong).mean()

    def evaluate(self, batch, split):
        pairs = batch[RATES]
        (users, items), ends = self(batch, pairs.edge_label_time), pairs.edge_label_index
        self.auroc[split].update(self.scores(users[ends[0]], items[ends[1]]).sigmoid(), pairs.edge_label)
        self.log(f"{split}_auroc", self.auroc[split], prog_bar=True, batch_size=len(pairs.edge_label))

    def validation_step(self, batch, _):
        self.evaluate(batch, "val")

    def test_step(self, batch, _):
        self.evaluate(batch, "test")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.005)


def read(folder):
    files = (np.load(folder / f"{name}.npz") for name in (folder.name, "attributes"))
    return {name: torch.from_numpy(array) for file in files for name, array in file.items()}


def synthetic(users=300, items=200, count=4000):
    """Each item is in fashion for a while."""
    times = torch.randint(10**7, (count,)).sort().values
    rated = (times * items / 10**7 + 8 * torch.randn(count)).long() % items
    arrays = {"num_users": users, "num_items": items, "item_x": torch.rand(items, 4)}
    for prefix, run in zip(PREFIXES, torch.arange(count).tensor_split([count * 8 // 10, count * 9 // 10]), strict=True):
        arrays[f"{prefix}edge_index"] = torch.stack([torch.randint(users, run.shape), rated[run]])
        arrays[f"{prefix}edge_time"] = times[run]
    return arrays


def as_graph(arrays):
    """All ratings are edges. A pair's time is a second before its own, so it sees no rating of that moment or later."""
    data = HeteroData()
    data["user"].x, data["item"].x = torch.ones(int(arrays["num_users"]), 1), arrays["item_x"].float()
    ends, times = ([arrays[f"{prefix}{name}"].long() for prefix in PREFIXES] for name in ("edge_index", "edge_time"))
    data[RATES].edge_index, data[RATES].time = torch.cat(ends, 1), torch.cat(times)
    data[RATED_BY].edge_index, data[RATED_BY].time = data[RATES].edge_index.flip(0), data[RATES].time
    data[RATES].edge_label_index, data[RATES].edge_label_time = ends[0], times[0] - 1
    for prefix, rated, when in zip(PREFIXES[1:], ends[1:], times[1:], strict=True):
        at_random = torch.stack([rated[0], torch.randint(int(arrays["num_items"]), when.shape)])
        data[RATES][f"{prefix}edge_label_index"] = torch.cat([rated, at_random], 1)
        data[RATES][f"{prefix}edge_label"] = (torch.arange(2 * len(when)) < len(when)).long()
        data[RATES][f"{prefix}edge_label_time"] = when.repeat(2) - 1
    return data


def most_popular(data):
    """The same test pairs, scored by each item's ratings in the training period."""
    pairs = data[RATES]
    counts = pairs.edge_label_index[1].bincount(minlength=data["item"].num_nodes)
    return float(binary_auroc(counts[pairs.test_edge_label_index[1]] / counts.max(), pairs.test_edge_label))


def main(args=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", nargs="?", type=Path, help="(default: synthetic ratings)")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args(args)

    L.seed_everything(0)
    data = as_graph(read(args.folder.resolve()) if args.folder else synthetic())
    module = NextRating(data["item"].num_features)
    datamodule = ScaleGNNDataModule(
        data,
        num_neighbors=[10, 3],
        time_attr="time",
        temporal_strategy="last",
        edge_batch_size=256,
        eval_batch_size=2048,
        neg_sampling="triplet",
    )
    trainer = L.Trainer(
        strategy=ScaleGNNStrategy(data_parallel=args.devices),
        devices=args.devices,
        max_epochs=args.epochs,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(module, datamodule=datamodule)
    scores = trainer.test(module, datamodule=datamodule, verbose=False)[0] | {"most_popular": most_popular(data)}
    trainer.print(f"Test ROC AUC: {scores['test_auroc']:.3f}; of the most popular items: {scores['most_popular']:.3f}")
    return scores


if __name__ == "__main__":
    main()
