"""Which item will a user buy next? A typed link predictor in a plain loop, which sees only the purchases before a pair.

Lines marked `# ScaleGNN` are all that differs from plain PyG. Each device is a replica, with batches of its own.

python examples/loop_links.py [--devices 2] [--epochs 3]
"""

import argparse

import lightning as L  # ScaleGNN
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.data import HeteroData
from torch_geometric.nn import HeteroConv, SAGEConv
from torchmetrics.classification import BinaryAUROC

from lightning_scalegnn import LinkNeighborLoader, ScaleGNNFabricStrategy  # ScaleGNN: was torch_geometric.loader

BUYS, BOUGHT_BY = ("user", "buys", "item"), ("item", "bought_by", "user")
USERS, ITEMS, KINDS, WIDTH = 300, 200, 8, 32


class NextPurchase(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(USERS, WIDTH)
        self.items = nn.Linear(KINDS, WIDTH)
        self.conv = HeteroConv({kind: SAGEConv(WIDTH, WIDTH) for kind in (BUYS, BOUGHT_BY)})

    def forward(self, batch):
        x = {"user": 0.1 * self.users(batch["user"].n_id), "item": self.items(batch["item"].x)}
        x = self.conv(x, batch.edge_index_dict)
        users, items = batch[BUYS].edge_label_index
        return (x["user"][users] * x["item"][items]).sum(dim=-1)


def purchases(count=6000):
    """In the order of their times. Each user buys one kind of item, and changes to the next every 2,000 purchases."""
    time = torch.arange(count)
    users = torch.randint(USERS, (count,))
    kinds = (users + (time + 7 * users) // 2000) % KINDS
    items = kinds + KINDS * torch.randint(ITEMS // KINDS, (count,))
    data = HeteroData()
    data["user"].num_nodes = USERS
    data["item"].x = F.one_hot(torch.arange(ITEMS) % KINDS).float()
    data[BUYS].edge_index = torch.stack([users, items])
    data[BOUGHT_BY].edge_index = torch.stack([items, users])
    data[BUYS].time = data[BOUGHT_BY].time = time
    return data


def loader_of(data, period, shuffle):
    """A pair's time is just before its own, so it sees neither its own edge nor any later one."""
    return LinkNeighborLoader(
        data,
        num_neighbors=[2],
        edge_label_index=(BUYS, data[BUYS].edge_index[:, period]),
        edge_label_time=data[BUYS].time[period] - 1,
        time_attr="time",
        temporal_strategy="last",
        neg_sampling="binary",
        batch_size=128,
        shuffle=shuffle,
    )


def main(args=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args(args)

    fabric = L.Fabric(strategy=ScaleGNNFabricStrategy(data_parallel=args.devices), devices=args.devices)  # ScaleGNN
    fabric.launch()  # ScaleGNN
    torch.manual_seed(0)
    data = purchases()
    training = loader_of(data, slice(5000), shuffle=True)
    testing = loader_of(data, slice(5000, None), shuffle=False)
    model = NextPurchase()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    model, optimizer = fabric.setup(model, optimizer)  # ScaleGNN
    training, testing = fabric.setup_dataloaders(training, testing)  # ScaleGNN

    for _ in range(args.epochs):
        model.train()
        for batch in training:
            optimizer.zero_grad()
            loss = F.binary_cross_entropy_with_logits(model(batch), batch[BUYS].edge_label)
            fabric.backward(loss)  # ScaleGNN: was loss.backward()
            optimizer.step()

    model.eval()
    auroc = BinaryAUROC(validate_args=False).to(fabric.device)  # ScaleGNN: was device
    with torch.no_grad():
        for batch in testing:
            auroc.update(model(batch).sigmoid(), batch[BUYS].edge_label.long())
    score = float(auroc.compute())  # It combines the replicas' shares of the pairs.
    fabric.print(f"test_auroc: {score:.3f}")  # ScaleGNN: was print, which every rank would run
    return score


if __name__ == "__main__":
    main()
