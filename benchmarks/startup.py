"""Start-up: the seconds from `python script.py` until eight forked ranks have finished their first step."""

import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

RANKS = 8
_MARK = "first step at "


def run(options: Any) -> None:
    _seconds()  # fills the cache of compiled kernels
    seconds = statistics.median(_seconds() for _ in range(options.rounds))
    print(f"\nStart-up: {RANKS} forked ranks finish their first step after {seconds:.1f} s, imports included")


def _seconds() -> float:
    start = time.time()
    command = [sys.executable, "-m", "benchmarks.startup"]
    job = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    if job.returncode:
        raise RuntimeError(f"The start-up benchmark failed:\n{job.stderr}")
    return float(job.stdout.partition(_MARK)[2].split()[0]) - start


def _train() -> None:
    import lightning as L
    import torch
    from torch_geometric.data import Data
    from torch_geometric.nn.models import GCN

    from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy

    class Classifier(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = GCN(32, 32, 2, 8, dropout=0.5)

        def training_step(self, batch: Data) -> torch.Tensor:
            return torch.nn.functional.cross_entropy(self.net(batch.x, batch.edge_index), batch.y)

        def on_train_batch_end(self, *_: Any) -> None:
            self.trainer.strategy.barrier()
            self.print(f"{_MARK}{time.time()}", flush=True)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.Adam(self.parameters())

    nodes = 10_000
    data = Data(torch.randn(nodes, 32), torch.randint(nodes, (2, 20 * nodes)), y=torch.randint(8, (nodes,)))
    strategy = ScaleGNNStrategy(start_method="fork")
    trainer = L.Trainer(accelerator="cpu", strategy=strategy, devices=RANKS, max_steps=1, barebones=True)
    trainer.fit(Classifier(), datamodule=ScaleGNNDataModule(data, batch_size=nodes // 4))


if __name__ == "__main__":
    _train()
