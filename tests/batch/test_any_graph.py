"""Graphs that plain PyG trains on: sparse attributes, labels of edges or of the graph, and two sets of edges."""

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn
from torch.testing import assert_close
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.loader import DataLoader

from lightning_scalegnn import ScaleGNNDataModule
from lightning_scalegnn.layers.adapt import adapted
from lightning_scalegnn.session.batches import made_whole
from support import graphs, ranks
from support.graphs import BUYS, CLASSES, FEATURES
from support.shards import compare, on_ranks, plain_batch, sharded_batch
from support.trainers import trainer_on
from support.training import Classifier, assert_same, on_grid, on_plain_lightning

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc]
IDS = torch.arange(67)[torch.arange(67) % 3 > 0]


def batches(data, **options):
    return list(ScaleGNNDataModule(data, **options).train_dataloader())


def with_sparse(layout, data=None):
    data = data or graphs.directed()
    return data.update({name: data[name].relu().to_sparse(layout=layout) for name in ("x", "edge_attr")})


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("options", [{}, {"batch_size": 30}, {"batch_size": 30, "seeds_first": True}])
def test_sparse_rows_are_those_of_the_dense_graph(layout, options):
    for got, expected in zip(
        batches(with_sparse(layout), **options), batches(graphs.directed(), **options), strict=True
    ):
        for name in ("x", "edge_attr"):
            assert got[name].layout == layout and torch.equal(got[name].to_dense(), expected[name].relu())


def layers():
    return nn.ModuleList([nn.Linear(FEATURES, 4), gnn.GCNConv(FEATURES, 4), gnn.GATConv(FEATURES, 4), nn.Linear(3, 2)])


def products(m, b):
    w, x = m[0].weight.t(), b.x.to(b.x.device).clone()
    convolved = m[1](x, b.edge_index), m[2](x, b.edge_index)
    return x.to_dense(), m[0](x), torch.sparse.mm(x, w), (x * 2) @ w, m[3](b.edge_attr), b.num_features, *convolved


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return torch.mm(x, weight)

    @staticmethod
    def backward(ctx, grad):
        return None, torch.mm(ctx.saved_tensors[0].t(), grad)


def written_to(m, b):
    b.x.values().mul_(2)
    return m[0](b.x), b.x.to_dense()


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_sparse_features_are_multiplied_where_they_are(layout):
    def check(grid):
        data = with_sparse(layout)
        for sample in (graphs.sample_of(data), graphs.sample_of(data, IDS), graphs.sample_of(data, IDS[:2])):
            assert compare(grid, sample, products, layers, ()) == {}
            assert_close(made_whole(sharded_batch(sample, grid)).to_dict(), plain_batch(sample).to_dict())
            assert list(compare(grid, sample, written_to, layers, ())) == ["values"]
            assert list(compare(grid, sample, lambda m, b: Product.apply(b.x, m[0].weight.t()), layers, ())) == ["mm"]

    on_ranks((1, 3, 1), check)


def test_sparse_features_train_as_dense_ones():
    dense, loading = graphs.directed(), {"batch_size": 30}
    expected = on_plain_lightning(Classifier, dense.update({"x": dense.x.relu()}), loading, max_epochs=1)
    assert_same(on_grid((3, 1, 1), Classifier, with_sparse(torch.sparse_csr), loading, max_epochs=1), expected)


def with_matrices():
    data, generator = graphs.directed(), torch.Generator().manual_seed(3)
    dense = torch.rand(67, 67, generator=generator) * (torch.rand(67, 67, generator=generator) < 0.1)
    data.adj_t, data.adj = dense.to_sparse_csr(), dense.t().to_sparse()
    return data, dense


def test_each_adjacency_keeps_its_own_edges():
    data, dense = with_matrices()
    for batch in batches(data, batch_size=30):
        assert_close(batch.adj_t.to_dense(), dense[batch.n_id][:, batch.n_id])
        assert_close(batch.adj.to_dense(), batch.adj_t.to_dense().t())
        assert_close(batch.edge_index, graphs.directed().subgraph(batch.n_id).edge_index)

    def both(m, b):
        return m(b.x, b.adj_t), m(b.x, b.edge_index, b.edge_weight), b.adj @ b.x

    def check(grid):
        data, _ = with_matrices()
        for ids in (None, IDS):
            assert compare(grid, graphs.sample_of(data, ids), both, lambda: gnn.GCNConv(FEATURES, 4)) == {}
        sparse = graphs.sample_of(with_sparse(torch.sparse_csr, data.clone()), IDS)
        assert compare(grid, sparse, lambda m, b: m(b.x, b.adj_t), lambda: gnn.GCNConv(FEATURES, 4), ()) == {}
        alone = Data(x=data.x, adj_t=data.adj_t)
        with adapted(layer := (torch.manual_seed(0), gnn.GCNConv(FEATURES, 4))[1]):
            rescaled = [sharded_batch(graphs.sample_of(graph, IDS, rescale=True), grid) for graph in (data, alone)]
            assert_close(*(made_whole(layer(batch.x, batch.adj_t)) for batch in rescaled))

    on_ranks((1, 3, 1), check)


def test_a_typed_graph_may_have_all_of_that():
    data = graphs.shop()
    x, dense = data["user"].x.relu(), (torch.arange(23 * 67).view(23, 67) % 7 == 0).float()
    data["user"].x, data[BUYS].adj_t, data[BUYS].y = x.to_sparse_csr(), dense.to_sparse_csr(), data[BUYS].edge_weight
    data["item"].y = torch.tensor([1])
    for batch in batches(data, batch_size=40):
        assert_close(batch["user"].x.to_dense(), x[batch["user"].n_id])
        assert_close(batch[BUYS].adj_t.to_dense(), dense[batch["item"].n_id][:, batch["user"].n_id])
        assert torch.equal(batch[BUYS].y, batch[BUYS].edge_weight) and batch["item"].y.tolist() == [1]

    def check(grid):
        sample = ScaleGNNDataModule(data.apply(torch.clone), 40).train_dataloader().source.sample(0, 0, 0)
        assert_close(made_whole(sharded_batch(sample, grid)).to_dict(), plain_batch(sample).to_dict())

    on_ranks((1, 3, 1), check)


def test_a_node_type_without_features_is_counted_from_its_labels_or_edges():
    data = HeteroData()
    data["user"].y, data["item"].name, data[BUYS].edge_index = torch.ones(4), "things", torch.tensor([[0], [5]])
    [batch] = batches(data)
    assert (len(batch["user"].n_id), len(batch["item"].n_id)) == (4, 6)


@pytest.mark.parametrize("has_x", [True, False])
@pytest.mark.parametrize("labelled", ["edges", "graph", "graph, as a scalar"])
def test_labels_and_masks_need_not_be_the_nodes(labelled, has_x):
    full = graphs.directed()
    y = {"edges": full.edge_weight, "graph": torch.tensor([[1.0, 0]])}.get(labelled, torch.tensor(3))
    data = Data(full.x if has_x else None, full.edge_index, y=y, train_mask=full.edge_weight > 0.5)
    data.feature_mask = torch.ones(FEATURES, dtype=torch.bool)
    epoch = batches(data, batch_size=30, eval_batch_size=30)
    assert sum(len(batch.n_id) for batch in epoch) == (67 if has_x else int(data.edge_index.max()) + 1)
    for batch in epoch:
        kept = torch.isin(data.edge_index, batch.n_id).all(0)
        assert torch.equal(batch.y, y[kept] if labelled == "edges" else y)
        assert torch.equal(batch.train_mask, data.train_mask[kept]) and len(batch.feature_mask) == FEATURES


def test_several_graphs_keep_a_label_each():
    data = Batch.from_data_list([graphs.directed(9, 20, seed).update({"y": torch.tensor([seed])}) for seed in range(3)])
    assert all(batch.y.tolist() == [0, 1, 2] for batch in batches(data, batch_size=10))


def test_numpy_attributes_stay_arrays():
    data = graphs.directed()
    for batch in batches(data.clone().apply(torch.Tensor.numpy, "x", "y", "train_mask"), batch_size=30):
        for name in ("x", "y", "train_mask"):
            assert torch.equal(torch.from_numpy(batch[name]), data[name][batch.n_id])


class Unusual(Classifier):
    def __init__(self):
        super().__init__(gnn.GCNConv(FEATURES, CLASSES))

    def rows(self, batch, split):
        z = self.net(batch.x, batch.edge_index) + self.net(batch.x, batch.adj_t)
        return z[batch.edge_index[0]] * z[batch.edge_index[1]] + F.pad(batch.edge_attr.to_dense(), (0, 2)), batch.y


def test_the_users_loader_may_yield_such_graphs():
    def losses(grid):
        torch.manual_seed(0)
        data, module = with_sparse(torch.sparse_coo, with_matrices()[0]), Unusual()
        data.y = data.y[data.edge_index[0]]
        trainer_on(grid, limit_val_batches=0).fit(module, DataLoader([data] * 2, batch_size=2))
        return module.losses

    assert_same(ranks.run(3, losses, (3, 1, 1)), ranks.run(1, losses, None)[0])
