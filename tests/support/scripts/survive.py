"""A user's script with dropout, samples and checkpoints, which dies on request in a job's first attempt."""

import argparse
import json
import os
import signal
import sys
import threading
from datetime import timedelta
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--devices", type=int, default=2)
parser.add_argument("--hosts", type=int, default=1)
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--timeout", type=float, default=3600)
parser.add_argument("--signal", default="SIGKILL")
parser.add_argument("--rank", type=int, default=1, help="which gets the signal")
parser.add_argument("--step", type=int, help="in which it is sent")
parser.add_argument("--in-checkpoint", action="store_true", help="count from the start of that step's checkpoint")
parser.add_argument("--in-validation", action="store_true", help="send it in the second of several batches")
parser.add_argument("--delay", type=float, default=0, help="in seconds")
options = parser.parse_args()
(options.folder / f"{os.getpid()}.pid").touch()

import lightning as L
import torch

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy, strategy
from support import graphs
from support.training import (
    QUIET,
    Classifier,
    Residual,
)


def attempt():
    return int(os.environ.get("SLURM_RESTART_COUNT", strategy.launch.rendezvous.attempt()))


class Module(Classifier):
    def on_train_batch_end(self, outputs, *_):
        if self.global_rank == 0:
            with (options.folder / f"losses-{attempt()}").open("a") as file:
                print(self.global_step, float(outputs["loss"]), file=file)
        if not (options.in_checkpoint or options.in_validation):
            self.fail()

    def on_validation_batch_start(self, batch, index):
        if options.in_validation and index == 1:
            self.fail()

    def on_validation_end(self):
        if self.global_rank == 0:
            with (options.folder / f"scores-{attempt()}").open("a") as file:
                print(self.global_step, float(self.trainer.callback_metrics["val_loss"]), file=file)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["ballast"] = torch.zeros(1 << 20)  # so that writing takes a while
        if options.in_checkpoint:
            self.fail()

    def fail(self):
        if (attempt(), self.global_rank, self.global_step) == (0, options.rank, options.step):
            timer = threading.Timer(options.delay, os.kill, (os.getpid(), getattr(signal, options.signal)))
            timer.start() if options.delay else timer.run()

    def on_fit_end(self):
        weights = {name: value.tolist() for name, value in self.state_dict().items()}
        (options.folder / f"{self.global_rank}.json").write_text(json.dumps(weights))


torch.manual_seed(0)
trainer = L.Trainer(
    strategy=ScaleGNNStrategy((options.devices * options.hosts, 1, 1), timeout=timedelta(seconds=options.timeout)),
    devices=options.devices,
    num_nodes=options.hosts,
    max_epochs=options.epochs,
    default_root_dir=options.folder,
    callbacks=[L.pytorch.callbacks.ModelCheckpoint(every_n_train_steps=2)],
    **QUIET | {"enable_checkpointing": True},
)
trainer.fit(Module(Residual(dropout=0.3)), ScaleGNNDataModule(graphs.directed(), batch_size=25, eval_batch_size=20))
