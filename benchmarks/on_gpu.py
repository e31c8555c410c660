"""On a GPU: Step on a graph with the full size of ogbn-products, against peers that keep the graph on the GPU too.

All sides run in one process, so that the graph is made once and the whole takes minutes.
"""

import gc
import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data

from benchmarks import lightning_runs, models, step
from benchmarks.harness import Options, print_rows
from benchmarks.products_like import CLASSES, FEATURES
from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy

SHARES, PRECISIONS = (1 / 64, 1 / 20, 1 / 4, 1), ("32-true", "bf16-mixed")
WARM, STEPS = 4, 12
SECONDS = 240  # for the table. With the start and `tiles`, `make bench-gpu` then fits nine minutes.
# Trains at this share and precision, with this dropout, until the callback says to stop.
Train = Callable[[float, str, float, models.AfterStep], None]


def run(options: Options) -> None:
    print("\nChecking that all sides compute the same, which compiles their kernels.", flush=True)
    small = generated(2000, torch.device("cuda"))
    ours, *peers = map(first_losses, [*sides(small, "cuda").values(), by_hand(small)])
    if any(math.dist(ours, peer) > step.TOLERANCE * math.hypot(*ours) for peer in peers):
        raise SystemExit(f"The sides compute different things: {ours}, but {peers}.")
    data = generated(10 * options.nodes, torch.device("cuda"))
    print(f"\n## On a GPU: a synthetic graph of {data.num_nodes:,} nodes and {data.num_edges:,} edges")
    report(sides(data, "cuda") | {"cuSPARSE by hand": by_hand(data)}, data.x.device)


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


def sides(data: Data, accelerator: Any) -> dict[str, Train]:
    device, on_host, datamodules = data.x.device, data.clone().cpu(), {}

    def fit(strategy: Any, batches: Any, precision: str, dropout: float, after_step: models.AfterStep) -> None:
        def end_step(trainer: L.Trainer, _: Any, outputs: dict[str, Tensor], *__: Any) -> None:
            trainer.should_stop = after_step(outputs["loss"])

        watch = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=end_step)
        options = {"max_epochs": -1, "barebones": True, "precision": precision, "callbacks": watch}
        trainer = L.Trainer(strategy=strategy, accelerator=accelerator, devices=1, **options)
        trainer.fit(lightning_runs.Classifier(step.net(dropout)), batches)

    def scalegnn(share: float, *settings: Any) -> None:
        if share not in datamodules:
            datamodules[share] = ScaleGNNDataModule(on_host, math.ceil(share * data.num_nodes) if share < 1 else None)
        fit(ScaleGNNStrategy(), datamodules[share], *settings)

    def pyg(share: float, *settings: Any) -> None:
        batches = itertools.repeat(data) if share == 1 else map(data.subgraph, _samples(data, share))
        fit(L.pytorch.strategies.SingleDeviceStrategy(device), batches, *settings)

    return {"scalegnn": scalegnn, "Lightning and PyG": pyg}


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


def report(sides: dict[str, Train], device: torch.device) -> None:
    def row(share: float, precision: str) -> list[str]:
        figures = [_timed(train, share, precision, device) for train in sides.values()]
        cells = [f"{time:.1f} ({busy:.0%})" if time < math.inf else "out of memory" for time, busy in figures]
        ratios = [f"{time / figures[0][0]:.2f}" for time, _ in figures[1:]]
        return [f"1/{1 / share:.0f}, {precision}", *cells, *ratios]

    heading = ["ms a step (the GPU works)", *sides, *(f"{name} / first" for name in list(sides)[1:])]
    print_rows(heading, itertools.starmap(row, itertools.product(SHARES, PRECISIONS)), SECONDS)


def first_losses(train: Train) -> list[float]:
    """On the whole graph and without dropout, every side must give the same."""
    return step.first_losses(lambda dropout, after_step: train(1, "32-true", dropout, after_step))


def _timed(train: Train, share: float, precision: str, device: torch.device) -> tuple[float, float]:
    """A step's milliseconds; and, from as many steps again under the profiler, the share in which a kernel runs."""
    steps, times = itertools.count(1), []
    profiler = (
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) if device.type == "cuda" else None
    )

    def after_step(loss: Tensor) -> bool:
        if (done := next(steps) - WARM) >= 0 and done % STEPS == 0:
            float(loss)  # The host waits for the device only here.
            times.append(time.perf_counter())
        if profiler is not None and done in (STEPS, 2 * STEPS):
            profiler.start() if done == STEPS else profiler.stop()
        return done >= (STEPS if profiler is None else 2 * STEPS)

    try:
        train(share, precision, models.DROPOUT, after_step)
    except torch.OutOfMemoryError:
        return math.inf, math.nan
    finally:
        gc.collect()
    seconds = times[1] - times[0]
    return 1000 * seconds / STEPS, math.nan if profiler is None else _busy_seconds(profiler) / seconds


def _busy_seconds(profiler: Any) -> float:
    """Kernels of two streams may overlap."""
    events = (event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    total = reached = 0.0
    for start, end in sorted((event.time_range.start, event.time_range.end) for event in events):
        total, reached = total + max(0, end - max(start, reached)), max(reached, end)
    return total / 1e6
