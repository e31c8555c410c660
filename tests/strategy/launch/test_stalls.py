"""Ranks that wait in different collectives end with the user's line. The timeout stays at 30 minutes throughout."""

import inspect
import time

import pytest
import torch
import torch.distributed as dist

from lightning_scalegnn import ScaleGNNDataModule
from lightning_scalegnn.comm import CollectiveError
from lightning_scalegnn.strategy.launch import stalls
from support import graphs, ranks
from support.trainers import trainer_on
from support.training import Classifier, Embedded


def fit(module, grid=(2, 1, 1)):
    trainer = trainer_on(grid)
    trainer.fit(module, ScaleGNNDataModule(graphs.directed(), 25))
    return trainer


def line_of(owner):
    lines, first = inspect.getsourcelines(owner)
    return f"test_stalls.py:{first + next(i for i, line in enumerate(lines) if '# alone' in line)}"


def with_quick_polls(function):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stalls, "_POLL_SECONDS", 0.2)
        return function()


class InStep(Classifier):
    def training_step(self, batch, index):
        if self.global_rank == 0:
            self.wrong = batch.x.sum().item()  # alone
        return super().training_step(batch, index)


class PlotsInValidation(Classifier):
    def validation_step(self, batch, _):
        out = self(batch)
        if self.global_rank == 3:
            self.wrong = out.cpu().numpy()  # alone


class InHook(Classifier):
    def on_train_batch_end(self, _, batch, index):
        if self.global_rank == 1:
            self.wrong = batch.y.sum().item()  # alone


class SavesTable(Embedded):
    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            self.wrong = self.table.weight.detach().cpu().numpy()  # alone


class OwnBarrier(Classifier):
    def on_train_epoch_end(self):
        if self.global_rank == 1:
            dist.barrier()  # alone
            self.wrong = True


class OwnGroup(Classifier):
    def on_train_start(self):
        self.group = dist.new_group()

    def on_train_epoch_end(self):
        dist.barrier(self.group)
        if self.global_rank == 1:
            dist.all_reduce(torch.ones(1), group=self.group)  # alone
            self.wrong = True


@pytest.mark.parametrize(
    ("build", "grid", "world_size"),
    [
        (InStep, (2, 1, 1), 2),
        (SavesTable, (1, 1, 1), 2),
        (OwnGroup, (2, 1, 1), 2),
        pytest.param(PlotsInValidation, (2, 2, 1), 4, marks=pytest.mark.long),
        pytest.param(InHook, (1, 2, 1), 4, marks=pytest.mark.long),
        pytest.param(OwnBarrier, (2, 1, 1), 2, marks=pytest.mark.long),
    ],
)
def test_a_collective_on_one_rank_is_an_error_on_all_and_never_a_number(build, grid, world_size):
    def run():
        module = build()
        with pytest.raises(CollectiveError, match=r"out of step.*global_rank == 0") as caught:
            fit(module, grid)
        return str(caught.value), hasattr(module, "wrong"), fit(Classifier(), grid).global_step

    outcomes = ranks.run(world_size, with_quick_polls, run)
    if build is OwnBarrier:
        ranks.stop(world_size)  # Their default group is closed.
    for message, has_number, later_steps in outcomes:
        assert line_of(build) in message and not has_number and later_steps > 0


def save_alone(folder):
    trainer = fit(Classifier())
    with pytest.raises(CollectiveError, match="save_checkpoint") as caught:
        if trainer.is_global_zero:
            trainer.save_checkpoint(folder / "last.ckpt")  # alone
        trainer.strategy.barrier()
    return str(caught.value)


@pytest.mark.long
def test_rank_zero_saves_a_checkpoint_alone_after_the_run(tmp_path):
    messages = ranks.run(2, save_alone, tmp_path)
    ranks.stop(2)
    assert all(line_of(save_alone) in message for message in messages)


class Slow(Classifier):
    """Each rank in turn keeps the others waiting, in a step and at a barrier that has another line on each rank."""

    def training_step(self, batch, index):
        if index == self.global_rank:
            time.sleep(1)
        return super().training_step(batch, index)

    def on_train_end(self):
        if self.global_rank == 0:
            time.sleep(1)
            self.trainer.strategy.barrier()
            dist.broadcast(torch.ones(1), 0)
        else:
            self.trainer.strategy.barrier()
            time.sleep(1)
            dist.broadcast(torch.ones(1), 0)


def test_a_slow_rank_is_never_accused():
    def run():
        compared, compare = [], stalls.disorder
        fit(Classifier(), (1, 2, 1))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(stalls, "_QUIET_POLLS", 1)
            patch.setattr(stalls, "disorder", lambda journals: compared.append(len(journals)) or compare(journals))
            return fit(Slow(), (1, 2, 1)).global_step, max(compared, default=0)

    assert ranks.run(4, with_quick_polls, run) == [(4, 4), (4, 0), (4, 0), (4, 0)]


@pytest.mark.long
def test_forked_ranks_end_with_the_line(job):
    assert job.start_warm("--start-method=fork", "--fault=out-of-step").exit_code() != 0
    job.assert_no_process_is_left(among=3)
    assert "out of step" in job.output() and "train.py:" in job.output()
