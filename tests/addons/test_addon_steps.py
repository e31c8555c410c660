"""Steps that call the add-ons themselves, in every stage of a Trainer, against plain Lightning."""

import lightning as L
import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch.testing import assert_close
from torch_geometric import utils

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy, radius_graph
from lightning_scalegnn.layers.addons import lower_addons
from support import graphs, ranks
from support.graphs import FEATURES

ts = pytest.importorskip("torch_scatter")
sp = pytest.importorskip("torch_sparse")


def normalised_product(module, h, batch):
    col, row = batch.edge_index
    matrix = sp.SparseTensor(row=row, col=col, value=batch.edge_weight, sparse_sizes=(len(h), len(h)))
    matrix = matrix.t().set_diag()
    return (matrix * matrix.sum(1).reciprocal().view(-1, 1)) @ h


def plain_product(module, h, batch):
    return sp.SparseTensor.from_edge_index(batch.edge_index, sparse_sizes=(len(h), len(h))).t() @ h


def table_product(module, h, batch):
    matrix = sp.SparseTensor.from_edge_index(batch.edge_index, sparse_sizes=(len(h), len(h)))
    return h + matrix.matmul(module.table(batch.n_id), "mean")


def scatters(module, h, batch):
    source, target = batch.edge_index
    weights = ts.scatter_softmax(h[source], target, 0)
    return ts.scatter_mean(weights * h[source], target, 0, dim_size=len(h)) + ts.scatter_max(h, batch.y, 0)[0][batch.y]


def plain_scatter(module, h, batch):
    return ts.scatter(h[batch.edge_index[0]], batch.edge_index[1], 0, dim_size=len(h))


def segments(module, h, batch):
    matrix = sp.SparseTensor.from_edge_index(batch.edge_index, sparse_sizes=(len(h), len(h)))
    pointers, col, _ = matrix.csr()
    return ts.segment_csr(h[col], pointers) + ts.segment_csr(h[col], pointers, reduce="max")


def search(module, h, batch):
    (source, target), _ = radius_graph(batch.x[:, :3], 1.0, cell=torch.eye(3) * 2)
    return ts.scatter(h[source], target, 0, dim_size=len(h)) / 10


def forces(module, h, batch):
    """A second derivative, in training."""
    if not module.training:
        return h
    source, target = batch.edge_index
    peaks = ts.scatter_max(h[source].sin() * batch.edge_weight[:, None], target, 0, dim_size=len(h))[0]
    energy = (peaks * scatters(module, h, batch)).square().sum()
    return torch.autograd.grad(energy, h, create_graph=True)[0]


def scripted_source(h: torch.Tensor, edge_index: torch.Tensor) -> torch.Tensor:
    messages = h[edge_index[0]]
    means = ts.scatter(messages, edge_index[1], 0, None, h.size(0), "mean")
    return means + ts.scatter(messages, edge_index[1], 0, None, h.size(0), "max")


def scripted(module, h, batch):
    return torch.jit.script(scripted_source)(h, batch.edge_index)


class Regressor(L.LightningModule):
    def __init__(self, mix):
        super().__init__()
        self.linear, self.table, self.mix = nn.Linear(FEATURES, 4), nn.Embedding(67, 4), mix

    def forward(self, batch):
        return self.mix(self, self.linear(batch.x), batch)

    def training_step(self, batch):
        return (self(batch) - 1).square().mean()

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.002)


def run(mix, devices, sampling, **options):
    L.seed_everything(0)
    module, data = Regressor(mix), ScaleGNNDataModule(graphs.directed(), **sampling)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    strategy = ScaleGNNStrategy(strict=True, **options) if devices else "auto"
    trainer = L.Trainer(strategy=strategy, devices=devices or 1, max_epochs=3, accelerator="cpu", **quiet)
    # What a validation caches in inference mode must serve training. With samples, training must show a sum first.
    before = None if sampling else trainer.validate(module, data, verbose=False)
    trainer.fit(module, data)
    return before, trainer.validate(module, data, verbose=False), module.linear.state_dict()


MIXES = [normalised_product, plain_product, table_product, scatters, plain_scatter, segments, search, forces, scripted]
RUNS = {
    "whole graph": (1, {}, {}),
    "samples": (3, {"batch_size": 30}, {}),
    "neighbourhoods": (1, {"batch_size": 10, "num_neighbors": [3]}, {}),
    "replicas": (4, {}, {"data_parallel": 2, "shard_tables": True}),
}


# On ordinary tensors the watch takes a scripted `torch_scatter` for a sum, so evaluation would get other graphs there.
@pytest.mark.parametrize(
    ("name", "mix"), [(name, mix) for name in RUNS for mix in MIXES if not (mix is scripted and RUNS[name][1])]
)
def test_a_step_equals_plain_lightnings(name, mix):
    devices, sampling, options = RUNS[name]
    [expected] = ranks.run(1, run, mix, 0, sampling)
    assert_close(ranks.run(devices, run, mix, devices, sampling, **options)[0], expected, rtol=1e-4, atol=1e-4)


def test_what_is_patched_still_scripts_and_compiles():
    def check():
        lower_addons()
        data = graphs.directed()
        matrix = sp.SparseTensor.from_edge_index(data.edge_index, sparse_sizes=(67, 67))
        for layer in (gnn.GCNConv(FEATURES, 4), gnn.AGNNConv()):
            assert_close(torch.jit.script(layer)(data.x, matrix), layer(data.x, matrix))

        def weights(scores, index):
            return ts.scatter_sum(utils.softmax(scores, index, num_nodes=67), index, dim_size=67)

        compiled = torch.compile(weights, backend="eager", fullgraph=True)
        assert_close(compiled(data.edge_weight, data.edge_index[1]), weights(data.edge_weight, data.edge_index[1]))

    ranks.run(1, check)
