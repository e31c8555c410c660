"""Table: a sampled step with a table that is built on `meta`; its memory on four ranks, and its time by table size."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import SAGEConv

from benchmarks import graphs, lightning_runs, models, step
from benchmarks.harness import Options, Side, compare
from benchmarks.measure import Measurement, peak_memory, reset_peak_memory
from benchmarks.products_like import CLASSES

ROWS, WIDTH = 2_000_000, 128
SHARE = 1 / 16


def run(options: Options) -> None:
    stores = {"path": graphs.stored(graphs.synthetic(options.nodes)), "tiny": graphs.stored(graphs.tiny())}
    rows, once = ROWS * options.nodes // 245_000, dataclasses.replace(options, rounds=1)
    for sparse, optimizer in ((False, "Adam"), (True, "SparseAdam")):
        sides = [Side("one rank", measure, ranks=1), Side("four ranks", measure, ranks=4)]
        compare(
            f"Table: {rows:,} rows, {optimizer}, one round",
            sides,
            once,
            "",
            against_best=False,
            rows=rows,
            sparse=sparse,
            **stores,
        )
    sides = [Side(f"{size:,} rows", measure, {"rows": size}) for size in (rows // 4, rows, 2 * rows)]
    compare("Table: a sparse step on one rank", sides, options, "", against_best=False, sparse=True, steps=40, **stores)


class _Embedded(lightning_runs.Classifier):
    def __init__(self, rows: int, sparse: bool) -> None:
        super().__init__(SAGEConv(WIDTH, CLASSES))
        self.table = nn.Embedding(rows, WIDTH, sparse=sparse, device="meta")
        self.net.requires_grad_(not sparse)  # SparseAdam takes no dense gradient.

    def training_step(self, batch: Any, _: int) -> Tensor:
        rows = self.table(batch.n_id * 7919 % self.table.num_embeddings)
        return models.masked_loss(self.net(rows, batch.edge_index), batch)

    def configure_optimizers(self) -> Any:
        return (torch.optim.SparseAdam if self.table.sparse else torch.optim.Adam)(
            [p for p in self.parameters() if p.requires_grad]
        )


def measure(path: str, tiny: str, rows: int, sparse: bool, steps: int = 2) -> dict[str, Measurement]:
    def per_step(path: str, rows: int, steps: int) -> float:
        batches = lightning_runs.stored_datamodule(path, SHARE)
        return step.per_step(lambda _, after: lightning_runs.fit(_Embedded(rows, sparse), batches, after, {}), steps)

    per_step(tiny, 100, 1)
    on_tiny = reset_peak_memory()
    seconds = per_step(path, rows, steps)
    return {step.TIME: Measurement(1000 * seconds), step.MEMORY: Measurement(peak_memory() - on_tiny)}
