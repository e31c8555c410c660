"""Ranks with other settings, or other weights, are told so."""

import os

import pytest
import torch

from lightning_scalegnn import ScaleGNNDataModule
from support import graphs, ranks
from support.trainers import trainer_on
from support.training import Classifier


def rank():
    return int(os.environ["RANK"])


class OwnRate(Classifier):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1 * (1 + rank()))


class OwnSchedule(Classifier):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5 / (1 + rank()))]


class RateChangedLater(Classifier):
    def on_train_epoch_start(self):
        self.optimizers().param_groups[0]["lr"] = 0.05 * (1 + rank())


class ClampedOnOneRank(Classifier):
    def on_train_batch_end(self, *_):
        if rank() == 0:
            self.net.last.weight.data.clamp_(-0.2, 0.2)


class Rounded(Classifier):
    def configure_optimizers(self):
        return torch.optim.SGD([{"params": self.parameters(), "name": f"of rank {rank()}"}], lr=0.1)

    def on_train_batch_end(self, *_):
        self.net.last.weight.data.mul_(1 + 2e-7 * rank())


def fit(build, grid):
    trainer_on(grid).fit(module := build(), ScaleGNNDataModule(graphs.directed()))
    return len(module.losses)


@pytest.mark.parametrize(
    ("build", "grid", "message"),
    [
        (OwnRate, (2, 1, 1), r"`lr` of group 0 of optimizer 0: it is 0.1 on ranks \[0\], but 0.2 on ranks \[1\]"),
        (OwnSchedule, (1, 1, 1), "`gamma` of scheduler 0: it is 0.5"),
        (RateChangedLater, (2, 1, 1), "`lr` of group 0 of optimizer 0: it is 0.05"),
        (ClampedOnOneRank, (1, 1, 1), "`net.last.weight` after epoch 0: .* 1 of the 12 trained parameters differ"),
    ],
)
def test_every_rank_names_the_difference(build, grid, message):
    def attempt():
        with pytest.raises(ValueError, match=message):
            fit(build, grid)

    ranks.run(2, attempt)


def test_rounding_is_no_difference():
    assert ranks.run(2, fit, Rounded, (2, 1, 1)) == [2, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda module: module.hparams.update(dropout=0.1 * rank()), "`hparams.dropout`"),
        (lambda module: module.hparams.update(hops=2 + rank()), "`hparams.hops`"),
        (lambda module: module.hparams.update(loss=["l1", "l2"][rank()]), "`hparams.loss`"),
        (lambda module: module.hparams.update(model={"widths": [8, 8 + rank()]}), "`hparams.model.widths`"),
        (lambda module: setattr(module.net.convs[0], "add_self_loops", rank() == 0), "`net.convs.0.add_self_loops`"),
        (lambda module: module.add_module("act", [torch.nn.ReLU, torch.nn.Tanh][rank()]()), "the class of the layer"),
    ],
)
def test_another_hyperparameter_is_refused(change, message):
    def attempt():
        change(module := Classifier())
        with pytest.raises(ValueError, match=f"differ in {message}"):
            fit(lambda: module, (2, 1, 1))

    ranks.run(2, attempt)


def test_names_and_seeds_may_differ():
    def build():
        module = Classifier()
        module.hparams.update(name=f"run {rank()}", seed=rank(), local_rank=rank())
        module.hparams.update(data=f"/scratch/{rank()}", started=f"12:0{rank()}", logger={"label": "ab"[rank()]})
        return module

    assert ranks.run(2, fit, build, (2, 1, 1)) == [2, 2]
