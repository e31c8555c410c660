"""Trains and evaluates a table on a grid, with replicas if a fourth size is given, and counts rank 0's open files."""

import json
import math
import sys
from pathlib import Path

import lightning as L
import psutil

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy
from support import graphs
from support.training import QUIET, Embedded

folder, sizes = Path(sys.argv[1]), [int(size) for size in sys.argv[2:]]


class Strategy(ScaleGNNStrategy):
    def _connected(self, parent):
        self.before = psutil.Process().num_fds()
        return super()._connected(parent)


class Module(Embedded):
    def on_train_end(self):
        self.trainer.strategy._pool.world.aside()  # as walks do
        if self.global_rank == 0:
            opened = psutil.Process().num_fds() - self.trainer.strategy.before
            (folder / "opened.json").write_text(json.dumps([math.prod(sizes), opened]))


trainer = L.Trainer(strategy=Strategy(sizes[:3], start_method="fork"), devices=math.prod(sizes), max_epochs=1, **QUIET)
trainer.fit(Module(), ScaleGNNDataModule(graphs.directed(), batch_size=30))
