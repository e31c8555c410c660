"""A rank that draws from a global generator by itself."""

import random

import lightning as L
import pytest
import torch

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy
from support import graphs, ranks
from support.training import QUIET, Classifier, assert_same


class DrawsAloneInItsStep(Classifier):
    def training_step(self, batch, index):
        if self.global_step >= 2 and self.global_rank == 0:
            random.random()
        return super().training_step(batch, index)


class DrawsAloneBeforeAStep(Classifier):
    def on_train_batch_start(self, *_):
        if self.global_step == 2 and self.global_rank == 0:
            torch.rand(1)


class ThenAddsNoiseToGradients(DrawsAloneBeforeAStep):
    def on_before_optimizer_step(self, _):
        for parameter in self.parameters() if self.global_step >= 2 else ():
            parameter.grad += 0.1 * torch.randn_like(parameter)


class ThenDrawsInThatStep(DrawsAloneBeforeAStep):
    def training_step(self, batch, index):
        return super().training_step(batch, index) * (torch.rand(()) if self.global_step >= 2 else 1)


def fit(build, size):
    torch.manual_seed(0)
    trainer = L.Trainer(
        **QUIET, strategy=ScaleGNNStrategy((size, 1, 1)), devices=size, max_steps=4, limit_val_batches=0
    )
    trainer.fit(module := build(), ScaleGNNDataModule(graphs.directed(), batch_size=20))
    return module.state_dict()


@pytest.mark.parametrize("build", [DrawsAloneInItsStep, ThenAddsNoiseToGradients])
def test_the_ranks_end_with_one_ranks_weights(build):
    assert_same(ranks.run(2, fit, build, 2), fit(build, 1))


def test_a_step_that_would_draw_different_numbers_raises():
    with pytest.raises(AssertionError, match="drew different random numbers"):
        ranks.run(2, fit, ThenDrawsInThatStep, 2)
