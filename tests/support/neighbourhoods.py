"""Graphs with times and pairs, and modules that read the seeds of a neighbourhood."""

import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn

from support import graphs
from support.graphs import BUYS, CLASSES, FEATURES
from support.training import Classifier

NOW = 1_700_000_000  # too fine for float32
HOPS = {"batch_size": 9, "num_neighbors": [3, 2]}


def times(count, seed=0):
    return NOW + torch.randint(40, (count,), generator=torch.Generator().manual_seed(seed))


def timed(num_edges=450):
    """With pairs for each split that are no edges of their time.

    `time` and `edge_time` are obeyed together. `born` is of the nodes alone, and `edge_seen` of the edges alone.
    """
    data = graphs.directed(num_edges=num_edges)
    data.time, data.edge_time = 2 * times(data.num_nodes), 2 * times(data.num_edges)
    data.born, data.edge_seen = data.time.clone(), data.edge_time.clone()
    return _with_pairs(data, data, (67, 67))


def timed_with_hubs():
    """Its rows have from no entries to about 10,000. Nearly any pair is an edge, so none is held out."""
    data = timed(80_000)
    for name in data.to_dict():
        if name.startswith(("val_edge", "test_edge")):
            del data[name]
    return data


def events_at_hubs():
    """Its pairs are some of its edges, at their times."""
    data = graphs.directed(num_edges=80_000)
    data.edge_time = times(data.num_edges)
    data.edge_label_index, data.edge_label_time = data.edge_index[:, :31], data.edge_time[:31]
    data.time = torch.full((data.num_nodes,), NOW)
    return data


def timed_shop():
    data = graphs.shop()
    for number, store in enumerate(data.edge_stores[:3]):
        store.edge_time = 2 * times(store.num_edges, number)
        store.edge_seen = store.edge_time.clone()
    for store in (data["user"], data["item"]):
        store.time = 2 * times(store.num_nodes)
        store.born = store.time.clone()
    return _with_pairs(data, data[BUYS], (67, 23))


def _with_pairs(data, store, sizes):
    generator = torch.Generator().manual_seed(5)
    for prefix, count in (("", 31), ("val_", 13), ("test_", 11)):
        ends = torch.stack([torch.randint(size, (count,), generator=generator) for size in sizes])
        store[f"{prefix}edge_label_index"], store[f"{prefix}edge_label_time"] = ends, 2 * times(count, 9) + 1
        store[f"{prefix}edge_label_stars"] = torch.rand(count, generator=generator)
    return data


class Seeds(Classifier):
    def rows(self, batch, _):
        return self(batch)[: batch.batch_size], batch.y[: batch.batch_size]

    def predict_step(self, batch, _):
        return self.rows(batch, "")[0]


def typed_sage(aggr="sum"):
    return gnn.to_hetero(gnn.GraphSAGE(-1, 8, 2, CLASSES), graphs.shop().metadata(), aggr)


def typed_convs(conv=gnn.SAGEConv, aggr="sum", **options):
    widths, kinds = {"user": FEATURES, "item": 4, "tag": 3}, graphs.shop().edge_types
    first = {kind: conv((widths[kind[0]], widths[kind[2]]), 8, **options) for kind in kinds}
    second = {kind: conv((8, 8), CLASSES, **options) for kind in kinds}
    return _TwoTyped(gnn.HeteroConv(first, aggr), gnn.HeteroConv(second, aggr))


class _TwoTyped(nn.ModuleList):
    def __init__(self, *convs):
        super().__init__(convs)

    def forward(self, x, edges):
        return self[1]({kind: rows.relu() for kind, rows in self[0](x, edges).items()}, edges)


class TypedSeeds(Seeds):
    def __init__(self, net=None):
        super().__init__(net or typed_convs())

    def forward(self, batch):
        return self.net(batch.x_dict, batch.edge_index_dict)

    def rows(self, batch, _):
        count = batch["user"].batch_size
        return self(batch)["user"][:count], batch["user"].y[:count]

    def training_step(self, batch, _):
        self.losses.append((loss := F.cross_entropy(*self.rows(batch, "train"))).item())
        return loss


class Linked(Classifier):
    """For pairs with or without types, and with either kind of negatives."""

    def __init__(self, is_typed=False):
        super().__init__(typed_convs() if is_typed else gnn.GraphSAGE(FEATURES, 8, 2))
        self.is_typed = is_typed

    def scores(self, batch):
        if self.is_typed:
            out, pairs = self.net(batch.x_dict, batch.edge_index_dict), batch[BUYS]
            return self._scores(out["user"], out["item"], pairs, batch["user"], batch["item"])
        return self._scores(*[self(batch)] * 2, *[batch] * 3)

    def _scores(self, sources, targets, pairs, of_sources, of_targets):
        if "src_index" in of_sources:
            gaps = targets[of_targets.dst_pos_index][:, None] - targets[of_targets.dst_neg_index]
            return (sources[of_sources.src_index][:, None] * gaps).sum(-1)
        scores = (sources[pairs.edge_label_index[0]] * targets[pairs.edge_label_index[1]]).sum(-1)
        return scores * pairs.edge_label_stars * (2 * pairs.edge_label - 1 if "edge_label" in pairs else 1)

    def training_step(self, batch, _):
        self.losses.append((loss := F.softplus(-self.scores(batch)).mean()).item())
        return loss

    def score(self, batch, split):
        self.log(f"{split}_loss", (scores := self.scores(batch)).mean(), batch_size=len(scores))

    def predict_step(self, batch, _):
        return self.scores(batch)
