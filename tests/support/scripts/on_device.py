"""Trains without end on the simulated device under the strict back end, or on a GPU, until a fault on one rank."""

import argparse
import os
import signal
import sys
import time
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("fault", choices=["raise", "memory", "kill"])
parser.add_argument("--rank", type=int, default=1)
parser.add_argument("--never-finishes", action="store_true", help="the device ignores an abort")
parser.add_argument("--no-abort", action="store_true", help="the product tears down without one")
parser.add_argument("--cuda", action="store_true", help="the ranks share a GPU over NCCL")
options = parser.parse_args()
(options.folder / f"{os.getpid()}.pid").touch()

if options.cuda:
    os.environ.update(NCCL_HOSTID=f"rank {os.environ['SLURM_PROCID']}", NCCL_IB_DISABLE="1")
else:
    from support import simulated_device, simulated_ranks, strict_backend

    strict_backend.OPTIONS.patience = 10 if options.no_abort else None
    strict_backend.OPTIONS.ignores_abort = options.never_finishes

import lightning as L
import torch

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy
from lightning_scalegnn.strategy.launch.faults import FaultWatch
from support import graphs
from support.training import QUIET, Classifier


class Module(Classifier):
    def training_step(self, batch, index):
        if self.global_step == 1 and self.global_rank == options.rank:
            # As on a GPU, the rank has launched work that it has not waited for. No other rank will join this.
            group = self.trainer.strategy._pool.world.gradients
            group.start_all_reduce(torch.zeros(12345, device=self.device))
            (options.folder / "fault").write_text(str(time.time()))
            if options.fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise (KeyError if options.fault == "raise" else torch.OutOfMemoryError)("the planted fault")
        return super().training_step(batch, index)


if options.no_abort:
    FaultWatch._abort = lambda *_: None
devices = [torch.device("cuda", 0)] * 2 if options.cuda else None
trainer = L.Trainer(
    **QUIET | {"accelerator": "cuda" if options.cuda else simulated_device.SimulatedAccelerator()},
    strategy=ScaleGNNStrategy((2, 1, 1), timeout=timedelta(hours=1), parallel_devices=devices),
    devices=1 if options.cuda else 2,
    max_epochs=-1,
)
with nullcontext() if options.cuda else simulated_ranks.without_triton():
    trainer.fit(Module(), ScaleGNNDataModule(graphs.directed(), batch_size=25))
