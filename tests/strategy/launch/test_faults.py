"""Faults end every rank cleanly. The scripts train without end, so only the fault can stop them."""

import signal

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, OnExceptionCheckpoint

from lightning_scalegnn import ScaleGNNDataModule
from lightning_scalegnn.comm import CollectiveError
from lightning_scalegnn.strategy.launch import faults
from support import graphs, ranks
from support.trainers import trainer_on
from support.training import Classifier

FORK = "--start-method=fork"


@pytest.mark.parametrize("fault", ["sigterm", "sigterm-parent"])
def test_sigterm_stops_forked_ranks_with_a_checkpoint(job, fault):
    assert job.start_warm(FORK, f"--fault={fault}").exit_code() == 0, job.output()
    job.assert_no_process_is_left(among=3)
    Classifier().load_state_dict(torch.load(job.folder / "sigterm.ckpt", weights_only=True)["state_dict"])
    assert not (job.folder / "test.json").exists()


@pytest.mark.parametrize("fault", [pytest.param("raise", marks=pytest.mark.long), "kill", "kill-parent"])
def test_a_fault_ends_all_forked_ranks(job, fault):
    assert job.start_warm(FORK, f"--fault={fault}").exit_code() != 0
    job.assert_no_process_is_left(among=3)
    assert fault != "raise" or "the planted fault" in job.output()


def test_the_others_quote_rank_zero_although_it_holds_the_store(job):
    job.start_as_slurm("--fault=raise", "--rank=0")
    assert job.exit_code(0) != 0 and job.exit_code(1) != 0
    assert "Rank 0 failed at" in (output := (job.folder / "1.log").read_text()) and "the planted fault" in output


def test_a_killed_rank_ends_the_others_without_a_launcher(job):
    assert job.start_as_slurm("--fault=kill").exit_code(0) == 1
    assert "Another rank has stopped" in job.output()


@pytest.mark.long
def test_rank_zero_dies_before_the_group_is_formed(job):
    assert job.start_warm("--fault=kill-early").exit_code() != 0
    job.assert_no_process_is_left(among=2)


@pytest.mark.long
def test_a_rank_that_catches_its_error_and_lives_on_is_ended(job):
    assert job.start("--fault=raise", "--catch").exit_code() != 0
    job.assert_no_process_is_left(among=2)
    assert "Rank 1 failed at" in job.output()


def fit(module=None, strategy=None, **options):
    module = module or Classifier()
    trainer_on((2, 1, 1), strategy, **options).fit(module, ScaleGNNDataModule(graphs.directed(), 25))
    return module.losses


class Failing(Classifier):
    def __init__(self, on_ranks):
        super().__init__()
        self.on_ranks = on_ranks

    def training_step(self, batch, index):
        if index == 1 and self.global_rank in self.on_ranks:
            raise ValueError("bad input")
        return super().training_step(batch, index)


def fail_then_fit(on_ranks, grace, folder):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Exception, match="bad input") as caught:
        patch.setattr(faults, "_GRACE_SECONDS", grace)
        fit(Failing(on_ranks), callbacks=OnExceptionCheckpoint(folder), enable_checkpointing=True)
    return type(caught.value), len(fit())


def test_an_error_on_all_ranks_leaves_the_group_usable(tmp_path):
    assert ranks.run(2, fail_then_fit, [0, 1], 60, tmp_path) == [(ValueError, 6)] * 2


def test_an_error_on_one_rank_reaches_the_others_and_a_new_trainer_works(tmp_path):
    errors = [CollectiveError, CollectiveError, CollectiveError, ValueError]
    assert ranks.run(4, fail_then_fit, [3], 1, tmp_path) == [(error, 4) for error in errors]
    assert torch.load(tmp_path / "on_exception.ckpt", weights_only=True)["global_step"] == 1


def test_slurms_requeue_signal_is_handled_by_all_ranks_at_a_steps_end():
    def run():
        steps = []

        def signal_one_rank(trainer, _, __, index):
            if trainer.global_step == 1 and trainer.global_rank == 1:
                trainer._signal_connector._slurm_sigusr_handler_fn(signal.SIGUSR1, None)

        trainer = trainer_on((2, 1, 1), callbacks=LambdaCallback(on_train_batch_start=signal_one_rank))
        trainer._signal_connector._slurm_sigusr_handler_fn = lambda *_: steps.append(trainer.global_step)
        trainer.fit(Classifier(), ScaleGNNDataModule(graphs.directed(), 25))
        return steps

    assert ranks.run(2, run) == [[2], [2]]
