"""d replicas equal one process that averages the same d samples."""

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn
from torch.testing import assert_close
from torch_geometric.data import Batch, Data

from lightning_scalegnn import ScaleGNNDataModule
from support import graphs, ranks
from support.trainers import trainer_on
from support.training import Classifier, Residual, assert_same, seed_each_rank_differently

BATCH_SIZE = 17  # four samples an epoch


def fit(grid, build=Classifier, **options):
    seed_each_rank_differently()
    module = build()
    trainer_on(grid, **options).fit(module, ScaleGNNDataModule(graphs.directed(), BATCH_SIZE))
    return module.state_dict()


@pytest.mark.parametrize(("grid", "replicas"), [((1, 2, 1), 2), ((1, 1, 1), 4)])
def test_replicas_equal_one_process_that_averages_their_samples(grid, replicas):
    [expected] = ranks.run(1, fit, None, accumulate_grad_batches=replicas, gradient_clip_val=0.5)
    assert_same(ranks.run(4, fit, grid, gradient_clip_val=0.5), expected)


class SkipsOddSamples(Classifier):
    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        return None if (index * self.trainer.world_size + self.global_rank) % 2 else loss


def test_one_replica_may_skip_a_step():
    [expected] = ranks.run(1, fit, None, SkipsOddSamples, accumulate_grad_batches=2)
    assert_same(ranks.run(2, fit, (1, 1, 1), SkipsOddSamples), expected)


def test_lazy_layers_get_the_weights_of_one_process():
    def build():
        return Classifier(Residual(lambda _, width: gnn.SAGEConv(-1, width)))

    [expected] = ranks.run(1, fit, None, build, accumulate_grad_batches=2)
    assert_same(ranks.run(4, fit, (2, 1, 1), build), expected)


def test_sync_batchnorm_normalises_over_all_replicas_samples():
    def build():
        return Classifier(Residual(norm=nn.BatchNorm1d))

    def on_joined_samples():
        torch.manual_seed(0)
        module, loader = build(), ScaleGNNDataModule(graphs.directed(), BATCH_SIZE).train_dataloader()
        optimizer, samples = module.configure_optimizers(), [Data(**sample.to_dict()) for sample in loader]
        for pair in (samples[:2], samples[2:]):
            batch = Batch.from_data_list(pair)
            out, masks = module(batch), [batch.train_mask & (batch.batch == replica) for replica in range(2)]
            optimizer.zero_grad()
            (sum(F.cross_entropy(out[mask], batch.y[mask]) for mask in masks) / 2).backward()
            optimizer.step()
        return module.state_dict()

    [expected] = ranks.run(1, on_joined_samples)
    assert_same(ranks.run(4, fit, (1, 1, 2), build, max_epochs=1, sync_batchnorm=True), expected)


class Plateau(Classifier):
    def training_step(self, batch, index):
        self.log("watched", float(self.global_step * (1 if self.global_rank else -1)))
        return super().training_step(batch, index)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return [optimizer], [{"scheduler": scheduler, "monitor": "watched", "interval": "step"}]


def test_a_plateau_scheduler_keeps_the_replicas_equal():
    first, second = ranks.run(2, fit, (1, 1, 1), Plateau)
    assert_close(first, second, rtol=0, atol=0)
