"""Moving in: the time from a call of `fit` to its first batch on a device, in a first `fit` and in a second.

Without a GPU it runs on the simulated device. The host's work is then the real one, and an upload is a copy in memory.
"""

import gc
import importlib.util
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import graphs, rehearsal
from benchmarks.harness import ROOT, Options, Side, compare
from benchmarks.measure import NOTES, Measurement, now
from benchmarks.products_like import FEATURES

LOADINGS: dict[str, dict[str, Any]] = {
    "samples": {"batch_size": 64},
    "samples, directed": {"batch_size": 64},
    "neighbourhoods": {"batch_size": 8, "num_neighbors": [2]},
}


def run(options: Options) -> None:
    if importlib.util.find_spec("triton") is None:
        print("\nLeft out: Moving in, which needs Triton.")
        return
    sides = [Side("all cores", measure), Side("one thread", measure, threads=1)]
    if options.other_tree is not None:
        sides.append(Side(f"{options.other_tree}, all cores", measure, {"tree": str(options.other_tree.resolve())}))
    arguments = {"path": graphs.synthetic(options.nodes), "tiny": graphs.tiny(), "device": options.device}
    for loading in LOADINGS:
        title = f"Moving in: {loading}"
        medians = compare(title, sides, options, "ms", against_best=False, loading=loading, **arguments)
        for name, times in medians.items():
            print(f"\n{name}: the second fit takes {times['second fit'] / times['first fit']:.2f} of the first's time.")


def measure(path: str, tiny: str, loading: str, device: str, tree: str = str(ROOT)) -> dict[str, Measurement]:
    """`tree` is the checkout whose package runs."""
    sys.path[:0] = [tree, str(Path(tree, "kernels"))]
    if device == "cpu":
        rehearsal.install_device(Path(tree))
    with rehearsal.without_triton() if device == "cpu" else nullcontext():
        _to_first_batch(_datamodule(tiny, loading), device)  # It loads the kernels.
        NOTES["package"] = Path(sys.modules["lightning_scalegnn"].__file__).parent
        batches = _datamodule(path, loading)
        return {f"{turn} fit": _to_first_batch(batches, device) for turn in ("first", "second")}


def _datamodule(path: str, loading: str) -> Any:
    from torch_geometric.data import Data

    from lightning_scalegnn import ScaleGNNDataModule

    graph = graphs.load(path)
    if "directed" in loading:
        graph["edge_index"] = graph["edge_index"][:, 1:].contiguous()
    return ScaleGNNDataModule(Data(**graph), **LOADINGS[loading])


def _to_first_batch(batches: Any, device: str) -> Measurement:
    import lightning as L

    class Reader(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = torch.nn.Linear(FEATURES, 1)

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), 0.1)

        def training_step(self, batch: Any, _: int) -> Tensor:
            self.check = [float(batch.x.square().sum()), float(batch.y.sum())]
            self.arrival = now()
            return self.net(batch.x).sum()

    module = Reader()
    where = rehearsal.trainer_options() if device == "cpu" else {"accelerator": device}
    trainer = L.Trainer(strategy="scalegnn", devices=1, max_steps=1, barebones=True, **where)
    gc.collect()  # A full collection takes as long as moving a small graph in, and would fall to any side.
    start = now()
    trainer.fit(module, batches)
    return Measurement(1000 * (module.arrival - start), module.check)
