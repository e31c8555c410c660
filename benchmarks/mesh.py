"""Mesh: a step of `examples/waves.py` on a 400 x 400 lattice: a rank's memory, and the bytes that it sends."""

import dataclasses
from typing import Any

import torch

from benchmarks.harness import Options, Side, compare
from benchmarks.measure import Measurement, peak_memory, reset_peak_memory

SIDE, SMALL_SIDE, BLOCKS, STEPS = 400, 48, 2, 2


def run(options: Options) -> None:
    sides = [Side("one rank", measure, ranks=1), Side("four ranks", measure, ranks=4)]
    sides.append(Side("four ranks, nodes shuffled", measure, {"is_shuffled": True}, ranks=4))
    once = dataclasses.replace(options, rounds=1)  # The machine's noise reaches neither figure.
    compare(f"Mesh: a {SIDE} x {SIDE} lattice, one round", sides, once, "", 1e-3, against_best=False)


def measure(is_shuffled: bool = False) -> dict[str, Measurement]:
    """The memory includes the graph and the batch, which every rank has whole."""
    _train(SMALL_SIDE, is_shuffled)
    before = reset_peak_memory()
    losses, sent = _train(SIDE, is_shuffled)
    return {"MB": Measurement(peak_memory() - before, losses), "kB sent": Measurement((sent[-1] - sent[-2]) / 1e3)}


def _train(side: int, is_shuffled: bool) -> tuple[list[float], list[int]]:
    """After each step: its loss, and the bytes sent so far."""
    from benchmarks.lightning_runs import fit
    from examples.waves import Simulator, waves

    torch.manual_seed(0)
    module: Any = Simulator(side, BLOCKS)
    state, later = waves(side, 2, seed=0).tensors
    if is_shuffled:
        order = torch.randperm(side * side)
        state, later, new_ids = state[:, order], later[:, :, order], order.argsort()
        module.senders, module.receivers = new_ids[module.senders], new_ids[module.receivers]
    losses: list[float] = []
    sent: list[int] = []

    def after_step(loss: torch.Tensor) -> bool:
        losses.append(float(loss))
        sent.append(module.trainer.strategy._pool.world.ledger.bytes_sent.total())
        return len(losses) == STEPS

    fit(module, torch.utils.data.DataLoader([(state, later)] * STEPS, None), after_step, {"shard_tensors": True})
    return losses, sent
