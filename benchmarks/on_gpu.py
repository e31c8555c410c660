"""On a GPU: Step on a graph with the full size of ogbn-products, against peers that keep the graph on the GPU too.

All sides run in one process, so that the graph is made once and the whole takes minutes.
"""

import gc
import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data

from benchmarks import lightning_runs, models, rehearsal, step
from benchmarks.harness import Options, print_rows
from benchmarks.products_like import CLASSES, FEATURES
from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy, release_graphs

SHARES, PRECISIONS = (1 / 64, 1 / 20, 1 / 4, 1), ("32-true", "bf16-mixed")
WARM, STEPS = 4, 12
SECONDS = 240  # for the table
CHECKED_NODES = 2000
TARGETS = {"Lightning and PyG": 4, "cuSPARSE by hand": 1.5}  # for their time over ours
# Trains at this share and precision, with this dropout, until the callback says to stop.
Train = Callable[[float, str, float, models.AfterStep], None]


class Timing(NamedTuple):
    """Of a step. Both are NaN if the device ran out of memory."""

    seconds: float
    busy: float  # the share of them in which a kernel runs

    def cell(self, scale: float, digits: int) -> str:
        return "out of memory" if math.isnan(self.seconds) else f"{scale * self.seconds:.{digits}f} ({self.busy:.0%})"


def run(options: Options) -> None:
    device = options.torch_device
    print("\nChecking that all sides compute the same, which compiles their kernels.", flush=True)
    small = generated(min(CHECKED_NODES, options.gpu_nodes), device)
    require_same(list(map(first_losses, sides(small, options).values())))
    data = generated(options.gpu_nodes, device)
    print(f"\n## Step: a synthetic graph of {data.num_nodes:,} nodes and {data.num_edges:,} edges")
    report(sides(data, options), options)
    release_graphs()


def require_same(results: list[list[float]], tolerance: float = step.TOLERANCE) -> None:
    """Ours come first."""
    ours, *peers = results
    if not all(math.dist(ours, peer) <= tolerance * math.hypot(*ours) for peer in peers):
        raise SystemExit(f"The sides compute different things: {ours}, but {peers}.")


def generated(num_nodes: int, device: torch.device, degree: int = 50) -> Data:
    """As `products_like`, with other random numbers."""
    torch.manual_seed(0)
    y = torch.randint(CLASSES, (num_nodes,), device=device).sort().values
    popularity = torch.randn(num_nodes, device=device, dtype=torch.float64).exp().cumsum(0)
    bounds = F.pad(popularity, (1, 0))[torch.searchsorted(y, torch.arange(CLASSES + 1, device=device))]

    def draw(low: Tensor | float, high: Tensor) -> Tensor:
        uniform = torch.rand(num_nodes * degree // 2, device=device, dtype=torch.float64)
        return torch.searchsorted(popularity, low + uniform * (high - low)).clamp_(max=num_nodes - 1)

    source = draw(0, popularity[-1])
    near = torch.rand(len(source), device=device) < 0.7
    target = draw(bounds[y[source]] * near, bounds[y[source] + 1].where(near, popularity[-1]))
    new_id = torch.randperm(num_nodes, device=device)
    source, target = new_id[source[source != target]], new_id[target[source != target]]
    keys = torch.cat([source * num_nodes + target, target * num_nodes + source]).unique()
    y = y[new_id.argsort()]
    x = 0.15 * torch.randn(CLASSES, FEATURES, device=device)[y] + torch.randn(num_nodes, FEATURES, device=device)
    mask = torch.arange(num_nodes, device=device) % 12 == 0
    return Data(x=x, edge_index=torch.stack([keys // num_nodes, keys % num_nodes]), y=y, train_mask=mask)


def fit(
    module: L.LightningModule,
    batches: Any,
    strategy: Any,
    options: Options,
    after_step: models.AfterStep,
    precision: Any = "32-true",
) -> None:
    """Train on the device until `after_step` says to stop."""

    def end_step(trainer: L.Trainer, _: Any, outputs: dict[str, Tensor], *__: Any) -> None:
        trainer.should_stop = after_step(outputs["loss"])

    watch = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=end_step)
    where = (
        rehearsal.trainer_options(precision)
        if options.is_rehearsal
        else {"accelerator": "cuda", "precision": precision}
    )
    trainer = L.Trainer(strategy=strategy, devices=1, max_epochs=-1, barebones=True, callbacks=watch, **where)
    trainer.fit(module, batches)


def sides(data: Data, options: Options) -> dict[str, Train]:
    on_host = data.clone().cpu()
    datamodules = {}

    def scalegnn(share: float, precision: str, dropout: float, after_step: models.AfterStep) -> None:
        if share not in datamodules:
            datamodules[share] = ScaleGNNDataModule(on_host, math.ceil(share * data.num_nodes) if share < 1 else None)
        module = lightning_runs.Classifier(step.net(dropout))
        fit(module, datamodules[share], ScaleGNNStrategy(), options, after_step, precision)

    def pyg(share: float, precision: str, dropout: float, after_step: models.AfterStep) -> None:
        batches = itertools.repeat(data) if share == 1 else map(data.subgraph, _samples(data, share))
        strategy = L.pytorch.strategies.SingleDeviceStrategy(options.torch_device)
        fit(lightning_runs.Classifier(step.net(dropout)), batches, strategy, options, after_step, precision)

    # The simulated device has no sparse tensors.
    loop = by_hand(on_host, compiles=False) if options.is_rehearsal else by_hand(data)
    return {"scalegnn": scalegnn, "Lightning and PyG": pyg, "cuSPARSE by hand": loop}


def by_hand(data: Data, compiles: bool = True) -> Train:
    """torch's CSR product, one normalisation for all layers, and no transpose, since the graph is symmetric."""
    warnings.filterwarnings("ignore", "Sparse")
    num_nodes, device = data.num_nodes, data.x.device
    loops = torch.arange(num_nodes, device=device) * (num_nodes + 1)
    keys = torch.cat([data.edge_index[0] * num_nodes + data.edge_index[1], loops]).sort().values
    rows, columns = (keys // num_nodes).int(), (keys % num_nodes).int()

    def cut(ids: Tensor) -> Tensor:
        numbers = torch.arange(len(ids) + 1, dtype=torch.int, device=device)
        position = torch.full((num_nodes,), -1, dtype=torch.int, device=device).index_copy_(0, ids, numbers[:-1])
        is_chosen = position >= 0
        kept = (is_chosen[rows] & is_chosen[columns]).nonzero()[:, 0]
        row, column = position[rows[kept]], position[columns[kept]]
        indptr = torch.searchsorted(row, numbers, out_int32=True)
        scale = indptr.diff().float().rsqrt()
        return torch.sparse_csr_tensor(indptr, column, scale[row] * scale[column], (len(ids),) * 2)

    def row_wise(x: Tensor, h: Tensor, bias: Tensor, weight: Tensor, shift: Tensor, dropout: float) -> Tensor:
        return x + F.dropout(F.relu(F.layer_norm(h + bias, bias.shape, weight, shift)), dropout)

    fused = torch.compile(row_wise, dynamic=True) if compiles else row_wise

    def train(share: float, precision: str, dropout: float, after_step: models.AfterStep) -> None:
        net = step.net(dropout).to(device)
        optimizer, adjacency = torch.optim.Adam(net.parameters(), models.LEARNING_RATE), None
        for ids in _samples(data, share):
            adjacency = adjacency if share == 1 and adjacency is not None else cut(ids)
            with torch.autocast(device.type, torch.bfloat16) if precision == "bf16-mixed" else nullcontext():
                x = net.first(data.x[ids])
                for conv, norm in zip(net.convs, net.norms, strict=True):
                    x = fused(x, _Symmetric.apply(adjacency, conv.lin(x)), conv.bias, norm.weight, norm.bias, dropout)
                chosen = data.train_mask[ids].nonzero()[:, 0]
                loss = F.cross_entropy(net.last(x[chosen]), data.y[ids[chosen]])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if after_step(loss.detach()):
                return

    return train


class _Symmetric(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, adjacency: Tensor, h: Tensor) -> Tensor:
        ctx.adjacency = adjacency
        with torch.autocast(h.device.type, enabled=False):
            return adjacency @ h.float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, ctx.adjacency @ grad.float()


def _samples(data: Data, share: float) -> Iterator[Tensor]:
    while True:
        parts = torch.randperm(data.num_nodes, device=data.x.device).tensor_split(round(1 / share))
        yield from (ids.sort().values for ids in parts)


def report(sides: dict[str, Train], options: Options) -> None:
    warm = 1 if options.is_rehearsal else WARM
    steps = 1 if options.is_rehearsal else STEPS

    def row(share: float, precision: str) -> list[str]:
        trains = [partial(train, share, precision, models.DROPOUT) for train in sides.values()]
        ours, *peers = [timed(train, warm, steps, options) for train in trains]
        cells = [timing.cell(1000, 1) for timing in (ours, *peers)]
        ratios = [f"{peer.seconds / ours.seconds:.2f}" for peer in peers]
        return [f"1/{1 / share:.0f}, {precision}", *cells, *ratios]

    ratios = [f"{name} / first (target: {TARGETS[name]} or more)" for name in list(sides)[1:]]
    heading = ["ms a step (the GPU works)", *sides, *ratios]
    print_rows(heading, itertools.starmap(row, itertools.product(SHARES, PRECISIONS)), SECONDS)


def first_losses(train: Train) -> list[float]:
    """On the whole graph and without dropout, every side must give the same."""
    return step.first_losses(lambda dropout, after_step: train(1, "32-true", dropout, after_step))


def timed(train: Callable[[models.AfterStep], None], warm: int, steps: int, options: Options) -> Timing:
    """The mean of so many `steps` after the `warm` ones. More then run under the profiler, which is slow."""
    activity = torch.profiler.ProfilerActivity.CPU if options.is_rehearsal else torch.profiler.ProfilerActivity.CUDA
    profiler = torch.profiler.profile(activities=[activity])
    profiled = min(steps, STEPS)
    counter = itertools.count(1 - warm)
    times = []
    stop_profiler = ExitStack()

    def after_step(loss: Tensor) -> bool:
        done = next(counter)
        if done in (0, steps, steps + profiled):
            float(loss.detach())  # The host waits for the device only here.
            times.append(time.perf_counter())
        if done == steps:
            stop_profiler.enter_context(profiler)
        if done == steps + profiled:
            stop_profiler.close()
        return done >= steps + profiled

    try:
        with stop_profiler:
            train(after_step)
    except torch.OutOfMemoryError:
        return Timing(math.nan, math.nan)
    finally:
        gc.collect()
    seconds = (times[1] - times[0]) / steps
    kind = torch.autograd.DeviceType.CPU if options.is_rehearsal else torch.autograd.DeviceType.CUDA
    return Timing(seconds, _busy_seconds(profiler, kind) / profiled / seconds)


def _busy_seconds(profiler: Any, kind: Any) -> float:
    """Kernels of two streams may overlap."""
    events = (event for event in profiler.events() if event.device_type == kind)
    total = reached = 0.0
    for start, end in sorted((event.time_range.start, event.time_range.end) for event in events):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total / 1e6
