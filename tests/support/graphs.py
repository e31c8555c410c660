"""Small graphs whose sizes divide by no grid."""

import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import remove_self_loops

from lightning_scalegnn.graph.in_memory import MemoryGraph
from lightning_scalegnn.graph.ownership import slots_of
from lightning_scalegnn.sampling.sample import Sample
from lightning_scalegnn.sampling.subset import Draw, Members, Subset

FEATURES, CLASSES, EDGE_FEATURES = 11, 5, 3


def directed(num_nodes=67, num_edges=450, seed=0):
    """Weighted, with hubs, repeated edges, three self-loops, and two isolated nodes last."""
    generator = torch.Generator().manual_seed(seed)
    ends = (torch.rand(2, num_edges, generator=generator) ** 2 * (num_nodes - 2)).long()
    edge_index = torch.cat([remove_self_loops(ends)[0], torch.tensor([[0, 2, 3], [0, 2, 3]])], dim=1)
    y = torch.randint(CLASSES, (num_nodes,), generator=generator)
    split = torch.rand(num_nodes, generator=generator)
    centres = torch.randn(CLASSES, FEATURES, generator=generator)
    return Data(
        x=centres[y] + torch.randn(num_nodes, FEATURES, generator=generator),
        edge_index=edge_index,
        edge_weight=torch.rand(edge_index.size(1), generator=generator) + 0.1,
        edge_attr=torch.randn(edge_index.size(1), EDGE_FEATURES, generator=generator),
        y=y,
        train_mask=split < 0.5,
        val_mask=(split >= 0.5) & (split < 0.75),
        test_mask=split >= 0.75,
    )


def sample_of(data, ids=None, **options):
    """The sample of just these nodes, or of all."""
    if ids is None:
        return Sample(MemoryGraph(data), **options)
    population = Members(slots_of(ids, data.num_nodes).sort().values.numpy())
    return Sample(MemoryGraph(data), {None: Subset(Draw(population, 0, 0, population.size))}, **options)


def tiny():
    """Fewer nodes than ranks: some ranks get no row, most no edge and no training node."""
    data = directed(6, 4)
    data.train_mask = torch.arange(6) == 2
    data.val_mask = data.test_mask = torch.arange(6) > 3
    return data


BUYS = ("user", "buys", "item")


def shop():
    """Labelled users, items with other features, and a type so small that samples miss it. Some users buy nothing."""
    generator, users, data = torch.Generator().manual_seed(2), directed(), HeteroData()
    for name in ("x", "y", "train_mask", "val_mask", "test_mask"):
        data["user"][name] = users[name]
    data["item"].x, data["tag"].x = torch.randn(23, 4, generator=generator), torch.randn(2, 3, generator=generator)
    buys = torch.stack([torch.randint(count, (170,), generator=generator) for count in (60, 23)]).unique(dim=1)
    data[BUYS].edge_index, data[BUYS].edge_weight = buys, torch.rand(buys.size(1), generator=generator)
    data["item", "rev_buys", "user"].edge_index = buys.flip(0)
    data["user", "follows", "user"].edge_index = users.edge_index
    data["tag", "marks", "item"].edge_index = torch.stack([torch.arange(23) % 2, torch.arange(23)])
    data["item", "has", "tag"].edge_index = data["tag", "marks", "item"].edge_index.flip(0)
    return data
