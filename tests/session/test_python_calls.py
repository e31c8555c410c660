"""How much Python a small step runs. On a GPU that would be the whole step. No count depends on timing."""

import logging
import math
import sys

import pytest
import torch

from benchmarks import host, products_like
from lightning_scalegnn.session import feed

WARM, STEPS = 12, 8  # The checks on kept rows follow steps 0, 1, 8 and 64.
MOST_EXTRA_CALLS = 1750


def calls_in_a_step(train):
    calls, steps = 0, 0

    def count(frame, event, _):
        nonlocal calls
        calls += event == "call"

    def after_step(_):
        nonlocal steps
        steps += 1
        sys.setprofile(count if WARM <= steps < WARM + STEPS else None)
        return steps == WARM + STEPS

    try:
        train(0.3, after_step)
    finally:
        sys.setprofile(None)
    return calls / STEPS


@pytest.mark.parametrize("trainer", [host.on_samples, host.on_neighbourhoods])
def test_a_step_makes_few_more_calls_than_plain_lightnings(trainer, monkeypatch, caplog):
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
        caplog.set_level(logging.ERROR, name)  # The benchmarks do that too, and this undoes it.
    monkeypatch.setattr(feed, "_QUICK_SECONDS", math.inf)  # So the sampler's calls count too.
    graph = {name: torch.from_numpy(array) for name, array in products_like.products_like(host.NODES).items()}
    ours, plain = (calls_in_a_step(trainer(graph, stock)) for stock in (False, True))
    assert plain > 1000
    assert ours - plain <= MOST_EXTRA_CALLS
