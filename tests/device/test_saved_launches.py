"""The shortcuts that only a device takes, to save launches, train as the CPU does."""

import math

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch.testing import assert_close

from lightning_scalegnn import ScaleGNNDataModule
from support import graphs, simulated_ranks
from support.marks import long, needs_triton
from support.training import QUIET, Classifier, Residual

pytestmark = needs_triton
HOPS = {"batch_size": 5, "num_neighbors": [3, 2]}
SAMPLED = {"batch_size": 30}


class Scored(Classifier):
    """`loss(self, scores, labels)` is a step, for the seeds or for the validation nodes, which are few."""

    def __init__(self, conv, loss):
        super().__init__(Residual(conv, dropout=0.3))
        self.loss = loss

    def training_step(self, batch, _):
        rows = slice(batch.batch_size) if "input_id" in batch else batch.val_mask
        loss = self.loss(self, self(batch)[rows], batch.y[rows])
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def plain(_, scores, labels):
    return F.cross_entropy(scores, labels)


def some_ignored(_, scores, labels):
    return F.nll_loss(scores.log_softmax(1), labels, ignore_index=1)


def all_ignored(_, scores, labels):
    return F.cross_entropy(scores, labels * 0 - 100)


def not_a_number(_, scores, labels):
    return F.cross_entropy(scores * math.nan, labels)


def penalised(module, scores, labels):
    loss = F.cross_entropy(scores, labels)
    (gradient,) = torch.autograd.grad(loss, module.net.first.weight, create_graph=True)
    return loss + gradient.square().sum()


def scaled_and_penalised(module, scores, labels):
    """The loss's own gradient then has a gradient."""
    loss = F.cross_entropy(scores, labels) * module.net.last.bias.exp().sum()
    (gradient,) = torch.autograd.grad(loss, module.net.first.weight, create_graph=True)
    return loss + gradient.square().sum() / 100


def all_ignored_and_penalised(module, scores, labels):
    return scaled_and_penalised(module, scores, labels * 0 - 100)


def no_rows_and_penalised(module, scores, labels):
    return scaled_and_penalised(module, scores[:0], labels[:0])


CASES = {
    "scaled and penalised": (gnn.SAGEConv, scaled_and_penalised, HOPS),
    "all ignored and penalised": (gnn.SAGEConv, all_ignored_and_penalised, HOPS),
    "no rows and penalised": (gnn.GCNConv, no_rows_and_penalised, SAMPLED),
    "hops of sage": (gnn.SAGEConv, plain, HOPS),
    "hops of gcn, penalised": (gnn.GCNConv, penalised, HOPS),
    "masked sage, penalised": (gnn.SAGEConv, penalised, SAMPLED),
    "masked gcn, some ignored": (gnn.GCNConv, some_ignored, SAMPLED),
    "all ignored": (gnn.GraphConv, all_ignored, HOPS),
    "not a number": (gnn.SAGEConv, not_a_number, HOPS),
    "hops of gat": (gnn.GATConv, plain, HOPS),
}


def trained(name, is_on_device):
    from support.simulated_device import SimulatedAccelerator

    conv, loss, loading = CASES[name]
    torch.manual_seed(0)
    module = Scored(conv, loss)
    options = {"accelerator": SimulatedAccelerator() if is_on_device else "cpu", "max_steps": 4, "limit_val_batches": 0}
    trainer = L.Trainer(**QUIET | options, devices=1, strategy="scalegnn")
    trainer.fit(module, datamodule=ScaleGNNDataModule(graphs.directed(), **loading))
    return module.losses, [parameter.detach().cpu() for parameter in module.parameters()]


@pytest.mark.parametrize("triton", [False, *long(True)])
@pytest.mark.parametrize("name", CASES)
def test_a_device_trains_as_the_cpu_does(name, triton):
    [expected] = simulated_ranks.run(1, trained, name, False, triton=False)
    [got] = simulated_ranks.run(1, trained, name, True, triton=triton)
    assert_close(got, expected, rtol=1e-4, atol=1e-5, equal_nan=name == "not a number")
    if name == "all ignored":
        assert got[0] == [0.0] * 4
