"""The cases of the operations and of every PyG layer again, on the simulated device, against plain PyG there."""

import importlib.util
import math
from unittest import mock

import pytest

from support import simulated_ranks
from support.cases import layer_sweep, messages, rules
from support.shards import small_chunks
from support.simulated_cases import TorchOnDevice, kept_grid, skip_if_unsupported

pytestmark = [pytest.mark.long, pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")]

SETTINGS = [
    pytest.param((1, 1, 1), None, id="one rank"),
    pytest.param((2, 1, 1), None, id="two ranks"),
    pytest.param((1, 1, 1), 12_000, id="budget"),
]


def check_rule(name, axes, budget):
    with mock.patch.dict(rules.NAMES, torch=TorchOnDevice()), simulated_ranks.quick_permutations():
        return rules.check(kept_grid(axes, budget), rules.CASES[name], "directed")


def check_layer(name, axes, budget):
    with mock.patch.object(layer_sweep, "torch", TorchOnDevice()), simulated_ranks.quick_permutations():
        return layer_sweep.check(kept_grid(axes, budget), layer_sweep.CASES[name])


def check_message(name, axes, budget):
    names = mock.patch.dict(messages.NAMES, torch=TorchOnDevice())
    with names, small_chunks(device=4096), simulated_ranks.quick_permutations():
        return messages.check(kept_grid(axes, budget), messages.CASES[name])


def on_device(check, name, axes, budget):
    skip_if_unsupported(name)
    return simulated_ranks.run(math.prod(axes), check, name, axes, budget)[0]


@pytest.mark.parametrize("name", rules.CASES)
@pytest.mark.parametrize(("axes", "budget"), SETTINGS)
def test_operation_equals_torch(axes, budget, name):
    gathered = on_device(check_rule, name, axes, budget)
    assert bool(gathered) == (name in rules.GATHERED.splitlines()), gathered


@pytest.mark.parametrize("name", layer_sweep.CASES)
@pytest.mark.parametrize(("axes", "budget"), SETTINGS)
def test_layer_equals_pyg(axes, budget, name):
    on_device(check_layer, name, axes, budget)


@pytest.mark.parametrize("name", ["sum", "several at once", "a softmax for each head", "a batch of states", "by hand"])
@pytest.mark.parametrize(("axes", "budget"), [*SETTINGS, pytest.param((2, 1, 1), 60_000, id="two with a budget")])
def test_messages_equal_pyg(axes, budget, name):
    assert not on_device(check_message, name, axes, budget)
