"""Every class in `torch_geometric.nn.conv`, with arguments to build and call it.

Run this file to write the table in `docs/layers.md` again.
"""

from unittest import mock

import torch
import torch_geometric.nn as gnn
from torch import nn

from lightning_scalegnn.comm.context import Tier
from lightning_scalegnn.layers import fused
from lightning_scalegnn.ops import attention as on_grid
from lightning_scalegnn.ops.tiled import attention as tiled
from support import ROOT, graphs
from support.graphs import EDGE_FEATURES as D
from support.graphs import FEATURES as F
from support.shards import Cases, compare

C = 6
DOC = ROOT / "docs" / "layers.md"
START, END = "<!-- sweep -->\n", "<!-- end of sweep -->\n"
RELATION = ("v", "to", "v")
METADATA = (["v"], [RELATION])
PLAIN, WEIGHTED, ATTRIBUTED = "x, e", "x, e, w", "x, e, a"
TYPED = "{'v': x}, {RELATION: e}"


def mlp(inputs, outputs=C):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


# The arguments that build each layer, and the source of those that it is called with.
LAYERS = {
    "AGNNConv": (lambda: (), PLAIN),
    "APPNP": (lambda: (3, 0.1), WEIGHTED),
    "ARMAConv": (lambda: (F, C, 2, 2), WEIGHTED),
    "AntiSymmetricConv": (lambda: (F,), PLAIN),
    "CGConv": (lambda: (F, D, "add", True), ATTRIBUTED),
    "ChebConv": (lambda: (F, C, 3), WEIGHTED),
    "ClusterGCNConv": (lambda: (F, C, 0.5), PLAIN),
    "DNAConv": (lambda: (10, 2, 2), "torch.stack([x[:, :10], x[:, 1:]], 1), e"),
    "DirGNNConv": (lambda: (gnn.GCNConv(F, C),), PLAIN),
    "EGConv": (lambda: (F, 8, ["symnorm", "max", "std"], 4), PLAIN),
    "EdgeConv": (lambda: (mlp(2 * F),), PLAIN),
    "FAConv": (lambda: (F,), "x, x * 2, e"),
    "FastRGCNConv": (lambda: (F, C, 3), "x, e, t"),
    "FeaStConv": (lambda: (F, C, 2), PLAIN),
    "FiLMConv": (lambda: (F, C, 3), "x, e, t"),
    "GATConv": (lambda: (F, C, 2, True, 0.2, 0.0, True, D), ATTRIBUTED),
    "GATv2Conv": (lambda: (F, C, 2), PLAIN),
    "GCN2Conv": (lambda: (F, 0.1, 0.5, 1), "x, x * 2, e, w"),
    "GCNConv": (lambda: (F, C), WEIGHTED),
    "GENConv": (lambda: (F, C), PLAIN),
    "GINConv": (lambda: (mlp(F), 0.1, True), PLAIN),
    "GINEConv": (lambda: (mlp(F), 0.1, True, D), ATTRIBUTED),
    "GMMConv": (lambda: (F, C, D, 2), ATTRIBUTED),
    "GPSConv": (lambda: (F, gnn.SAGEConv(F, F)), PLAIN),
    "GatedGraphConv": (lambda: (12, 2), WEIGHTED),
    "GeneralConv": (lambda: (F, C, D, "add", False, True, 2, True), ATTRIBUTED),
    "GraphConv": (lambda: (F, C), WEIGHTED),
    "HANConv": (lambda: (F, C, METADATA, 2), TYPED),
    "HEATConv": (lambda: (F, C, 5, 3, 4, D, 4), "x, e, y, t, a"),
    "HGTConv": (lambda: (F, C, METADATA, 2), TYPED),
    "HeteroConv": (lambda: ({RELATION: gnn.SAGEConv(F, C)},), TYPED),
    "HypergraphConv": (lambda: (F, C), PLAIN),
    "LEConv": (lambda: (F, C), WEIGHTED),
    "LGConv": (lambda: (), WEIGHTED),
    "MFConv": (lambda: (F, C, 4), PLAIN),
    "MeshCNNConv": (lambda: (F, C), "x, torch.stack([(torch.arange(4 * n) * 7) % n, torch.arange(4 * n) // 4])"),
    "MixHopConv": (lambda: (F, C), WEIGHTED),
    "NNConv": (lambda: (F, C, mlp(D, F * C)), ATTRIBUTED),
    "PDNConv": (lambda: (F, C, D, 4), ATTRIBUTED),
    "PNAConv": (lambda: (F, C, ["mean", "min", "std"], ["identity", "amplification"], torch.arange(9)), PLAIN),
    "PPFConv": (lambda: (mlp(F + 4),), "x, x[:, :3].detach(), x[:, 3:6].detach(), e"),
    "PointGNNConv": (lambda: (mlp(F, 3), mlp(F + 3), mlp(C, F)), "x, x[:, :3], e"),
    "PointNetConv": (lambda: (mlp(F + 3),), "x, x[:, :3], e"),
    "PointTransformerConv": (lambda: (F, C), "x, x[:, :3], e"),
    "RGATConv": (lambda: (F, C, 3), "x, e, t"),
    "RGCNConv": (lambda: (F, C, 3), "x, e, t"),
    "ResGatedGraphConv": (lambda: (F, C), PLAIN),
    "SAGEConv": (lambda: (F, C), PLAIN),
    "SGConv": (lambda: (F, C, 2), WEIGHTED),
    "SSGConv": (lambda: (F, C, 0.1, 2), WEIGHTED),
    "SignedConv": (lambda: (F, C, True), "x, e[:, t == 0], e[:, t > 0]"),
    "SimpleConv": (lambda: ("mean", "self_loop"), WEIGHTED),
    "SuperGATConv": (lambda: (F, C, 2), PLAIN),
    "TAGConv": (lambda: (F, C), WEIGHTED),
    "TransformerConv": (lambda: (F, C, 2, True, True, 0.0, D), ATTRIBUTED),
    "WLConv": (lambda: (), "y, e"),
    "WLConvContinuous": (lambda: (), WEIGHTED),
}
NEED_ADD_ONS = {
    "CuGraphGATConv": lambda: (F, C),
    "CuGraphRGCNConv": lambda: (F, C, 3),
    "CuGraphSAGEConv": lambda: (F, C),
    "DynamicEdgeConv": lambda: (mlp(2 * F), 3),
    "FusedGATConv": lambda: (F, C, 1, True, 0.2, 0.0, False),
    "GravNetConv": lambda: (F, C, 2, 2, 3),
    "PANConv": lambda: (F, C, 2),
    "SplineConv": lambda: (F, C, D, 2),
    "XConv": lambda: (F, C, 3, 2),
}


def check(grid, case):
    """Compare the layer with plain PyG, and return how it ran."""
    name, (arguments, call) = case

    layers = []

    def apply(layer, batch):
        layers.append(layer)
        names = {"x": batch.x, "e": batch.edge_index, "w": batch.edge_weight, "a": batch.edge_attr, "y": batch.y}
        names |= {"t": batch.edge_type, "n": batch.num_nodes, "torch": torch, "RELATION": RELATION}
        return layer(*eval(f"({call})", names))

    data = graphs.directed()
    data.edge_type = torch.arange(data.num_edges) % 3
    with (
        mock.patch.object(fused, "operator", wraps=fused.operator) as product,
        mock.patch.object(on_grid, "attend", wraps=on_grid.attend) as attention,
        mock.patch.object(tiled, "attend", wraps=tiled.attend) as in_tiles,
    ):
        build = lambda: getattr(gnn, name)(*arguments())  # noqa: E731
        gathered = compare(grid, graphs.sample_of(data), apply, build, ("x", "edge_weight", "edge_attr"))
    is_fused = product.called or attention.called or in_tiles.called
    tier = Tier.GATHER if gathered else Tier.FUSED if is_fused else Tier.GENERAL
    if isinstance(layers[-1], gnn.MessagePassing):
        assert grid.run.layer_tiers[layers[-1]] == tier, "The run's report would name another tier."
    return "gathers" if gathered else tier.name.lower(), sorted(gathered)


CASES = Cases({name: (name, case) for name, case in LAYERS.items()}, check)


def table(axes):
    results = {name: CASES.result(name, axes) for name in sorted(LAYERS)}
    lines = ["| Tier | Count | Layers |", "| --- | --- | --- |"]
    for tier in ("fused", "general", "gathers"):
        names = [
            f"`{name}`" + (f" (in {', '.join(operations)})" if operations else "")
            for name, (found, operations) in results.items()
            if found == tier
        ]
        lines.append(f"| {tier} | {len(names)} | {', '.join(names)} |")
    lines.append(
        f"| not run: needs a compiled add-on | {len(NEED_ADD_ONS)} | {', '.join(f'`{n}`' for n in NEED_ADD_ONS)} |"
    )
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    before, _, rest = DOC.read_text().partition(START)
    DOC.write_text(before + START + table((1, 1, 1)) + END + rest.partition(END)[2])
