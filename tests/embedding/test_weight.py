"""A sharded table's weight is a parameter like any other."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_scalegnn import ScaleGNNDataModule
from support import graphs, ranks
from support.graphs import FEATURES
from support.trainers import trainer_on
from support.training import Embedded, assert_same, on_grid, on_plain_lightning


class Sign(torch.autograd.Function):
    forward = staticmethod(lambda ctx, rows: rows.sign())
    backward = staticmethod(lambda ctx, grad: grad)


def zeroed_row(self, _):
    nn.init.zeros_(self.table.weight[0])
    nn.init.constant_(self.table.weight[3:5], 0.5)
    return self.table.weight


def perturbed_and_restored(self, batch):
    saved = self.table.weight.data
    self.table.weight.data = saved + 1
    moved = self.table(batch.n_id).detach()
    self.table.weight.data = saved
    return self.table(batch.n_id) + moved


def row_kept_over_steps(self, batch):
    if self.trainer.state.fn != "fit":
        return self.table(batch.n_id)
    row = vars(self).setdefault("row", self.table.weight.detach()[2])
    return self.table(batch.n_id) + row.clone()


def own_gradient(self, batch):
    rows = self.table(batch.n_id)
    if not self.training:
        return rows
    (gradient,) = torch.autograd.grad(rows.tanh().sum(), self.table.weight, retain_graph=True)
    return rows * gradient.norm() / 10


def hooked_and_written(self, batch):
    rows = self.table(batch.n_id * 1)
    if rows.requires_grad:
        rows.register_hook(lambda grad: grad * 2)
    return rows.add_(1)


@torch.no_grad()
def normalised(self, _):
    weight = self.table.weight
    weight.div_(weight.norm(dim=1, keepdim=True).clamp(min=1))
    return 0


READS = {
    "normalised": normalised,
    "hooked and written": hooked_and_written,
    "zeroed row": zeroed_row,
    "function": lambda self, _: Sign.apply(self.table.weight),
    # With torch's `eps`, the norm of a constant row would be rounding alone.
    "norm and loss": lambda self, batch: (
        F.layer_norm(self.table.weight, (FEATURES,), eps=0.1) * F.cross_entropy(self.table.weight, batch.y)
    ),
    "perturbed and restored": perturbed_and_restored,
    "row kept over steps": row_kept_over_steps,
}


def all_reads():
    return Embedded(lambda self, batch: sum(read(self, batch) for read in READS.values()) / len(READS))


@pytest.mark.parametrize(
    ("grid", "replicas", "strategy"), [((2, 1, 1), 1, {}), ((1, 1, 1), 2, {}), ((1, 1, 1), 1, {"memory_budget": 4000})]
)
def test_uses_of_the_weight_equal_a_plain_tables(grid, replicas, strategy):
    expected = on_plain_lightning(all_reads, graphs.directed())
    assert_same(on_grid(grid, all_reads, graphs.directed(), None, strategy, replicas), expected)


@pytest.mark.parametrize(("grid", "strategy"), [((2, 1, 1), {}), ((1, 1, 1), {"memory_budget": 4000})])
def test_autograd_grad_finds_the_weight(grid, strategy):
    expected = on_plain_lightning(lambda: Embedded(own_gradient), graphs.directed())
    assert_same(on_grid(grid, lambda: Embedded(own_gradient), graphs.directed(), None, strategy), expected)


@pytest.mark.parametrize(("grid", "replicas"), [((1, 1, 1), 2), ((1, 1, 2), 1)])
def test_the_weights_data_meets_each_replicas_own_batch(grid, replicas):
    def read(self, batch):
        data, own = self.table.weight.data, batch.x.mean(0)
        pooled = (
            (data * own).mean(0) + self.net.lin_l(data).mean() + self.net(data[batch.n_id], batch.edge_index).mean()
        )
        return self.table(batch.n_id) + data[batch.n_id] + pooled

    outcomes = [
        on_grid(grid, lambda: Embedded(read), graphs.directed(), {"batch_size": 30}, {"shard_tables": shards}, replicas)
        for shards in (True, False)
    ]
    assert_same([outcomes[0]], outcomes[1])


def test_autograd_grad_is_refused_with_replicas():
    def attempt():
        with pytest.raises(RuntimeError, match="one replica's gradient of the table `table`"):
            trainer_on((1, 1, 1)).fit(Embedded(own_gradient), ScaleGNNDataModule(graphs.directed()))

    ranks.run(2, attempt)


def test_a_write_to_a_sparse_gradient_counts():
    class Halving(Embedded):
        def on_after_backward(self):
            self.table.weight.grad.mul_(0.5)

    expected = on_plain_lightning(lambda: Halving(sparse=True), graphs.directed(), {"batch_size": 30})
    assert_same(on_grid((2, 1, 1), lambda: Halving(sparse=True), graphs.directed(), {"batch_size": 30}), expected)


def test_lr_find_leaves_no_trial_step_in_a_table(tmp_path):
    def weights():
        torch.manual_seed(0)
        module, trainer = Embedded(), trainer_on((2, 1, 1), default_root_dir=tmp_path)
        module.lr, before = 0.1, module.table.weight.detach().clone()
        L.pytorch.tuner.Tuner(trainer).lr_find(module, ScaleGNNDataModule(graphs.directed(), 30), num_training=4)
        return torch.equal(module.table.weight, before)

    assert ranks.run(2, weights) == [True, True]
