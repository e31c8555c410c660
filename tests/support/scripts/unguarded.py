"""A script without a main guard, which PyG's `Sequential` imports: python unguarded.py FOLDER"""

import sys
from pathlib import Path

import lightning as L
import torch
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv, Sequential

from lightning_scalegnn import ScaleGNNFabricStrategy

fabric = L.Fabric(accelerator="cpu", devices=1, strategy=ScaleGNNFabricStrategy())
fabric.launch()
model = fabric.setup(Sequential("x, edge_index", [(GCNConv(2, 3), "x, edge_index -> x")]))
graph = fabric.strategy.batch_to_device(Data(torch.ones(2, 2), torch.tensor([[0], [1]])))
with Path(sys.argv[1], "runs.txt").open("a") as runs:
    print(*model(graph.x, graph.edge_index).shape, file=runs)
