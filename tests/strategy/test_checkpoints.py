"""Checkpoints load into the plain module, and resume on any grid as if the run had never stopped."""

import errno
import os
import resource
import signal

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.testing import assert_close

from lightning_scalegnn import ScaleGNNDataModule
from support import DATA, graphs, ranks
from support.marks import long
from support.trainers import trainer_on
from support.training import Classifier, Residual

VERSION_1 = DATA / "version_1.ckpt"
STEPS, EPOCHS = 4, 3


class Noisy(Classifier):
    """Draws on shards and on an ordinary tensor, and follows a schedule."""

    def __init__(self, sigterm_at=None):
        super().__init__(Residual(dropout=0.3))
        self.sigterm_at, self.seen = sigterm_at, []

    def training_step(self, batch, index):
        loss = super().training_step(batch, index) * (1 + torch.rand(()))
        self.seen.append((self.current_epoch, index, batch.n_id.tolist(), loss.item()))
        if (
            self.trainer.fit_loop.total_batch_idx + 1 == self.sigterm_at
            and self.global_rank == self.trainer.strategy.world_size - 1
        ):
            os.kill(os.getpid(), signal.SIGTERM)
        return loss

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)]


def fit(grid, replicas=1, resume=None, saving=None, sigterm_at=None, **options):
    torch.manual_seed(1 if resume else 0)  # The checkpoint must bring the seed.
    module = Noisy(sigterm_at)
    if saving:
        options |= {
            "enable_checkpointing": True,
            "callbacks": ModelCheckpoint(save_top_k=-1, filename="{step}", **saving),
        }
    trainer = trainer_on(grid, **{"max_epochs": EPOCHS} | options)
    datamodule = ScaleGNNDataModule(graphs.directed(), batch_size=18 // replicas)
    try:
        trainer.fit(module, datamodule=datamodule, ckpt_path=resume, weights_only=True)
    except SIGTERMException:
        assert sigterm_at
    return module.seen, module.state_dict()


def assert_continues(resumed, unbroken, done):
    for (seen, weights), (all_seen, final_weights) in zip(resumed, unbroken, strict=True):
        assert [step[:3] for step in seen] == [step[:3] for step in all_seen[done:]]
        assert_close([step[3] for step in seen], [step[3] for step in all_seen[done:]], rtol=1e-4, atol=1e-4)
        assert_close(weights, final_weights, rtol=1e-4, atol=1e-4)


LIMITS = {
    "epochs": {},
    "steps": {"max_epochs": -1, "max_steps": STEPS * EPOCHS},
    "epochs, no validation": {"limit_val_batches": 0},
    "steps, no validation": {"max_epochs": -1, "max_steps": STEPS * EPOCHS, "limit_val_batches": 0},
}
SOME_LIMITS = ["epochs", "steps, no validation", *long("steps", "epochs, no validation")]
MOMENTS = {
    "in mid-epoch": ({"every_n_train_steps": 1}, 6),
    "at the last batch": ({"every_n_train_steps": 1}, 4),
    "at epoch end": ({"save_on_train_epoch_end": True}, 4),
    "after validation": ({"save_on_train_epoch_end": False}, 4),
}


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("limits", SOME_LIMITS)
def test_resuming_on_another_grid_equals_an_unbroken_run(moment, limits, tmp_path):
    (saving, step), options = MOMENTS[moment], LIMITS[limits]
    if moment == "after validation" and "no validation" in limits:
        options = LIMITS[limits.partition(",")[0]] | {"val_check_interval": 2}
        step = 6
    unbroken = ranks.run(2, fit, (2, 1, 1), saving=saving | {"dirpath": tmp_path}, **options)
    resumed = ranks.run(1, fit, (1, 1, 1), resume=tmp_path / f"step={step}.ckpt", **options)
    assert_continues(resumed, unbroken[:1], step)


@pytest.mark.parametrize("step", [6, 4], ids=["in mid-epoch", "at the last batch"])
@pytest.mark.parametrize("limits", SOME_LIMITS)
def test_sigterm_to_one_rank_leaves_a_checkpoint_that_resumes(step, limits, tmp_path):
    options = LIMITS[limits]
    stopped = ranks.run(2, fit, (1, 2, 1), sigterm_at=step, default_root_dir=tmp_path, **options)
    assert [len(seen) for seen, _ in stopped] == [step, step]
    resumed = ranks.run(1, fit, (1, 1, 1), resume=tmp_path / "sigterm.ckpt", **options)
    assert_continues(resumed, ranks.run(1, fit, (1, 1, 1), **options), step)


def test_sigterm_waits_for_an_accumulated_gradient(tmp_path):
    options = {"accumulate_grad_batches": 2}
    [(seen, _)] = ranks.run(1, fit, (1, 1, 1), sigterm_at=5, default_root_dir=tmp_path, **options)
    assert len(seen) == 6
    resumed = ranks.run(1, fit, (1, 1, 1), resume=tmp_path / "sigterm.ckpt", **options)
    assert_continues(resumed, ranks.run(1, fit, (1, 1, 1), **options), 6)


def test_each_replica_resumes_its_own_samples_and_noise(tmp_path):
    unbroken = ranks.run(4, fit, (1, 1, 2), 2, saving={"every_n_train_steps": 6, "dirpath": tmp_path})
    assert_continues(ranks.run(2, fit, (1, 1, 1), 2, resume=tmp_path / "step=6.ckpt"), unbroken[::2], 6)


def test_a_checkpoint_loads_into_the_plain_module(tmp_path):
    [(_, weights), _] = ranks.run(2, fit, (1, 1, 2), saving={"dirpath": tmp_path}, max_epochs=1)
    module = Noisy()
    module.load_state_dict(torch.load(tmp_path / "step=4.ckpt", weights_only=True)["state_dict"])
    assert_close(module.state_dict(), weights)


def test_format_version_1_still_resumes():
    """The file is step 6 of `fit((1, 1, 1))`. A new format gets a new file beside it."""
    assert torch.load(VERSION_1, weights_only=True)["scalegnn"]["version"] == 1
    assert_continues(ranks.run(1, fit, (1, 1, 1), resume=VERSION_1), ranks.run(1, fit, (1, 1, 1)), 6)


def test_a_later_format_is_refused(tmp_path):
    checkpoint = torch.load(VERSION_1, weights_only=True)
    checkpoint["scalegnn"]["version"] = 99
    torch.save(checkpoint, tmp_path / "later.ckpt")
    with pytest.raises(ValueError, match="checkpoint format 99"):
        fit((1, 1, 1), resume=tmp_path / "later.ckpt")


def test_a_checkpoint_of_plain_lightning_resumes(tmp_path):
    ranks.run(1, fit, None, saving={"every_n_train_steps": 6, "dirpath": tmp_path})
    for seen, _ in ranks.run(2, fit, (2, 1, 1), resume=tmp_path / "step=6.ckpt"):
        assert [step[:2] for step in seen] == [divmod(step, STEPS) for step in range(6, STEPS * EPOCHS)]


def save_twice(path, fault):
    trainer = trainer_on((2, 1, 1), max_epochs=1)
    trainer.fit(Classifier(), datamodule=ScaleGNNDataModule(graphs.directed()))
    trainer.save_checkpoint(path)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)

    def refuse(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    with pytest.MonkeyPatch.context() as patch:
        if fault == errno.EFBIG:  # The write fails half way, as on a full disk.
            resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
        else:
            patch.setattr(os, "replace", refuse)
        try:
            trainer.lightning_module.net.last.bias.data += 1
            trainer.save_checkpoint(path)
        except OSError as error:
            return error.errno, path.read_bytes() == before
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("fault", [errno.EFBIG, errno.EACCES], ids=["no room", "refused"])
def test_a_failed_write_raises_on_every_rank_and_keeps_the_earlier_file(fault, tmp_path):
    assert ranks.run(2, save_twice, tmp_path / "last.ckpt", fault) == [(fault, True)] * 2
    assert os.listdir(tmp_path) == ["last.ckpt"]
