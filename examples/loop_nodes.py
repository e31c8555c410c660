"""A node classifier in a plain loop. Lines marked `# ScaleGNN` are all that differs from plain PyG.

python examples/loop_nodes.py [graph.npz] [--devices 2] [--epochs 10]
"""

import argparse

import lightning as L  # ScaleGNN
import torch
import torch.nn.functional as F
from torch_geometric.nn.models import GraphSAGE

from lightning_scalegnn import NeighborLoader, datasets  # ScaleGNN: was torch_geometric.loader


def main(args=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("path", nargs="?", help="a .npz graph (default: a synthetic one)")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args(args)
    data = datasets.read_npz(args.path) if args.path else datasets.synthetic()

    fabric = L.Fabric(strategy="scalegnn", devices=args.devices)  # ScaleGNN
    fabric.launch()  # ScaleGNN
    torch.manual_seed(0)
    model = GraphSAGE(data.num_features, 64, num_layers=2, out_channels=int(data.y.max()) + 1, dropout=0.3)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    model, optimizer = fabric.setup(model, optimizer)  # ScaleGNN
    loader = NeighborLoader(data, [10, 10], input_nodes=data.train_mask, batch_size=256, shuffle=True)

    for _ in range(args.epochs):
        model.train()
        for batch in fabric.setup_dataloaders(loader):  # ScaleGNN
            optimizer.zero_grad()
            out = model(batch.x, batch.edge_index)[: batch.batch_size]
            fabric.backward(F.cross_entropy(out, batch.y[: batch.batch_size]))  # ScaleGNN: was loss.backward()
            optimizer.step()

    model.eval()
    with torch.no_grad():
        graph = fabric.strategy.batch_to_device(data)  # ScaleGNN: was data.to(device)
        is_right = model(graph.x, graph.edge_index).argmax(dim=-1) == graph.y
        accuracy = float(is_right[graph.test_mask].float().mean())
    fabric.print(f"test_acc: {accuracy:.3f}")  # ScaleGNN: was print, which every rank would run
    return accuracy


if __name__ == "__main__":
    main()
