"""Training on the simulated device, with the Triton kernels interpreted, against the same run on the CPU."""

import math
import os
from contextlib import nullcontext

import lightning as L
import torch

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy
from support import simulated_ranks
from support.cases.device import CASES
from support.interpreter import programs_backwards
from support.marks import needs_triton, sweep
from support.training import QUIET, assert_same

pytestmark = needs_triton

KINDS = [
    "product",
    "attention",
    "general",
    "table",
    "typed",
    "pairs",
    "walks",
    "neighbourhoods",
    "product, budget",
    "attention, budget",
]
# Every case runs on each of these grids. Those that are not named are marked `long`.
QUICK = {(1, 1, 1): KINDS, (2, 1, 1): ["product", "table"], (1, 2, 2): []}


def fit(name, grid, is_simulated, deterministic=False):
    from support import simulated_device  # Only the ranks may import it.

    build, loading, graph, budget = CASES[name]
    torch.manual_seed(0)
    module, strategy = build(), ScaleGNNStrategy(grid, strict=True, memory_budget=budget)
    options = {"accelerator": simulated_device.SimulatedAccelerator() if is_simulated else "cpu", "max_steps": 3}
    trainer = L.Trainer(
        **QUIET | options,
        strategy=strategy,
        devices=int(os.environ.get("WORLD_SIZE", 1)),
        check_val_every_n_epoch=3,
        deterministic=deterministic,
    )
    simulated_device.COUNTS.clear()
    with nullcontext() if (name, grid) == ("product", (1, 1, 1)) else simulated_ranks.quick_permutations():
        trainer.fit(module, datamodule=ScaleGNNDataModule(graph(), **loading))
    assert len(module.losses) == 3
    assert simulated_device.COUNTS["launches"] > 0 or not is_simulated
    assert budget is None or strategy._pool.offloader.moved["bytes"] > 0
    metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
    return {"losses": module.losses, "metrics": metrics, "weights": module.state_dict()}


@sweep(CASES, QUICK)
def test_training_equals_the_cpus(grid, name):
    [expected] = simulated_ranks.run(1, fit, name, (1, 1, 1), False)
    assert_same(simulated_ranks.run(math.prod(grid), fit, name, grid, True), expected)


def fit_in_two_orders(name, grid):
    try:
        first = fit(name, grid, True, deterministic=True)
        with programs_backwards():
            return first, fit(name, grid, True, deterministic=True)
    finally:
        torch.use_deterministic_algorithms(False)


@sweep(CASES, {(1, 1, 1): ["attention with edges", "neighbourhoods"]})
def test_a_deterministic_run_gives_the_same_bits_in_any_order_of_programs(grid, name):
    """New memory is then filled with NaN, so this also shows that no kernel reads what was never written."""
    [(first, second)] = simulated_ranks.run(1, fit_in_two_orders, name, grid)
    torch.testing.assert_close(second, first, rtol=0, atol=0)
