"""The layers of the ready-made classifier."""

from itertools import pairwise

import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import Tensor, nn


class Stack(nn.Module):
    def __init__(self, architecture: str, widths: list[int], heads: int, dropout: float) -> None:
        super().__init__()
        self.dropout, self.layers = dropout, nn.ModuleList()
        for depth, (width, next_width) in enumerate(pairwise(widths), 2):
            if architecture == "gat":
                count = heads if depth < len(widths) else 1
                self.layers.append(gnn.GATConv(width, next_width // count, count))
            else:
                layer = {"gcn": gnn.GCNConv, "sage": gnn.SAGEConv, "mlp": nn.Linear}[architecture]
                self.layers.append(layer(width, next_width))

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None) -> Tensor:
        for depth, layer in enumerate(self.layers):
            if depth:
                x = F.dropout(F.relu(x), self.dropout, self.training)
            if isinstance(layer, gnn.GCNConv):
                x = layer(x, edge_index, edge_weight)
            else:
                x = layer(x) if isinstance(layer, nn.Linear) else layer(x, edge_index)
        return x


class ResidualGCN(nn.Module):
    def __init__(self, in_channels: int, width: int, out_channels: int, num_layers: int, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.first = nn.Linear(in_channels, width)
        self.convs = nn.ModuleList(gnn.GCNConv(width, width) for _ in range(num_layers))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(num_layers))
        self.last = nn.Linear(width, out_channels)

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None) -> Tensor:
        x = self.first(x)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = x + F.dropout(F.relu(norm(conv(x, edge_index, edge_weight))), self.dropout, self.training)
        return self.last(x)


class Transformer(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int, num_layers: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, width)
        self.blocks = nn.ModuleList(TransformerBlock(width, heads, dropout) for _ in range(num_layers))
        self.last = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, outputs))

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        x = self.first(x)
        for block in self.blocks:
            x = block(x, edge_index)
        return self.last(x)


class TransformerBlock(nn.Module):
    """Adds attention over a node's edges, and then a feed-forward layer, each of its normalised input."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), gnn.TransformerConv(width, width // heads, heads)
        inner = 2 * width
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.norm(x), edge_index))
        return x + self.dropout(self.feed_forward(x))
