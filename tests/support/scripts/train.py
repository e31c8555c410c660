"""A user's script, with a fault on request. Each process leaves its id, and each rank its result, in `folder`."""

import argparse
import json
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--devices", type=int, default=2)
parser.add_argument("--start-method")
parser.add_argument("--backend")
parser.add_argument(
    "--fault", choices=["raise", "kill", "sigterm", "sigterm-parent", "kill-parent", "kill-early", "out-of-step"]
)
parser.add_argument("--rank", type=int, default=1, help="where the fault happens")
parser.add_argument("--catch", action="store_true", help="the failing process lives on")
parser.add_argument("--standalone", action="store_true", help="use pytorch_lightning")
parser.add_argument("--notebook", action="store_true")
options = parser.parse_args()
(options.folder / f"{os.getpid()}.pid").touch()

import lightning
import psutil
import pytorch_lightning
import torch

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy, strategy
from support import graphs
from support.training import (
    QUIET,
    Steps,
)

package = pytorch_lightning if options.standalone else lightning.pytorch


class Module(Steps, package.LightningModule):
    def setup(self, stage):
        (options.folder / f"{os.getpid()}.pid").touch()
        torch.ones(1 << 20).exp()  # on OpenMP's threads

    def training_step(self, batch, index):
        if self.global_step == 1 and self.global_rank == options.rank:
            if options.fault == "raise":
                raise KeyError("the planted fault")
            if options.fault == "out-of-step":
                batch.x.sum().item()
            if options.fault is not None:
                target = os.getppid() if options.fault.endswith("parent") else os.getpid()
                os.kill(target, signal.SIGTERM if options.fault.startswith("sigterm") else signal.SIGKILL)
        return super().training_step(batch, index)

    def on_train_end(self):
        result = {
            "losses": self.losses,
            "threads": torch.get_num_threads(),
            "group": torch.distributed.is_initialized(),
            "listens": [c.laddr.ip for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN],
        }
        (options.folder / f"{self.global_rank}.json").write_text(json.dumps(result))


def main():
    torch.ones(1 << 20).exp()
    torch.manual_seed(0)
    if options.notebook:
        package.trainer.connectors.accelerator_connector._IS_INTERACTIVE = True
    if options.fault == "kill-early" and "LOCAL_RANK" not in os.environ:
        strategy.launch.join_process_group = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    module = Module()
    trainer = package.Trainer(
        # Long enough that a test fails if the timeout is what ends a fault.
        strategy=ScaleGNNStrategy(
            process_group_backend=options.backend, start_method=options.start_method, timeout=timedelta(hours=1)
        ),
        devices=options.devices,
        max_epochs=-1 if options.fault else 2,
        default_root_dir=options.folder,
        **QUIET,
    )
    datamodule = ScaleGNNDataModule(graphs.directed(), batch_size=25)
    try:
        trainer.fit(module, datamodule=datamodule)
    except KeyError:
        if options.catch:
            time.sleep(3600)
        raise
    [scores] = trainer.test(module, datamodule=datamodule, verbose=False)
    if trainer.is_global_zero:
        (options.folder / "test.json").write_text(json.dumps(scores))


if __name__ == "__main__":
    main()
