"""A job that is started again ends as an unbroken one does."""

import itertools
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.testing import assert_close

from lightning_scalegnn import ScaleGNNDataModule
from lightning_scalegnn.strategy.launch import restarts
from support import graphs
from support.trainers import trainer_on
from support.training import Classifier


class Scored(Classifier):
    def on_validation_epoch_end(self):
        self.log("score", [2.0, 1.0, 3.0, 4.0, 5.0][self.current_epoch])


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs as a new process of one SLURM job would."""

    def run(requeues, callbacks=(), seed=0, epochs=5):
        monkeypatch.setenv("SLURM_JOB_ID", "7")
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(requeues))
        monkeypatch.setattr(restarts, "_strategies", itertools.count())
        torch.manual_seed(seed)
        options = {"default_root_dir": tmp_path, "enable_checkpointing": True, "logger": CSVLogger(tmp_path)}
        trainer = trainer_on((1, 1, 1), max_epochs=epochs, callbacks=list(callbacks), log_every_n_steps=1, **options)
        trainer.fit(Scored(), ScaleGNNDataModule(graphs.directed()))
        return trainer

    return run


def weights(trainer: L.Trainer):
    return trainer.lightning_module.state_dict()


def test_a_fit_that_stopped_early_stays_stopped(command):
    first, second = (command(requeues, [EarlyStopping("score", patience=1)]) for requeues in (0, 1))
    assert first.global_step == second.global_step == 3
    assert_close(weights(second), weights(first))


def test_the_best_checkpoint_is_remembered(command):
    command(0, [ModelCheckpoint(monitor="score")], epochs=3)
    best = command(1, [ModelCheckpoint(monitor="score")]).checkpoint_callback
    assert best.best_model_score == 1 and Path(best.best_model_path).name == "epoch=1-step=2.ckpt"


def test_a_repeated_command_never_resumes_from_the_other_run(command):
    expected = weights(command(0, seed=1, epochs=2))
    command(0, seed=2, epochs=1)
    with pytest.warns(UserWarning, match="same command line more than once"):
        assert_close(weights(command(1, seed=1, epochs=2)), expected)


def test_a_command_that_repeats_only_after_the_requeue_starts_afresh(command):
    command(0, seed=1, epochs=1)
    assert len(command(1, seed=1, epochs=2).lightning_module.losses) == 1
    with pytest.warns(UserWarning, match="same command line more than once"):
        assert len(command(1, seed=2, epochs=2).lightning_module.losses) == 2


@pytest.mark.parametrize(("seed", "fold"), [(2, "a"), (1, "b")])
def test_a_script_that_skips_a_finished_run_starts_the_next_afresh(command, monkeypatch, seed, fold):
    monkeypatch.setenv("FOLD", "a")
    command(0, seed=1, epochs=1)
    monkeypatch.setenv("FOLD", fold)
    with pytest.warns(UserWarning, match="has run to its end in this job"):
        assert len(command(1, seed=seed, epochs=1).lightning_module.losses) == 1


def test_a_run_without_a_seed_resumes_if_it_was_interrupted(command):
    kill = L.pytorch.callbacks.LambdaCallback(on_train_epoch_start=lambda trainer, _: 1 / (2 - trainer.current_epoch))
    with pytest.raises(ZeroDivisionError):
        command(0, [kill], seed=1)
    assert len(command(1, seed=2).lightning_module.losses) == 3
