"""The cases of operations and layers under CUDA's autocast, on the simulated device, against plain PyG there."""

import math
from contextlib import suppress
from functools import partial
from unittest import mock

import pytest
import torch
from torch_geometric.nn import models

from support import mixed_precision, simulated_ranks
from support.cases import attention, autocast, layer_sweep, layers, messages, rules
from support.graphs import FEATURES
from support.marks import needs_triton
from support.mixed_precision import Mixed, TorchRefuses
from support.simulated_cases import TorchOnDevice, kept_grid, skip_if_unsupported

pytestmark = [pytest.mark.long, needs_triton]

each_setting = pytest.mark.parametrize(
    ("axes", "mixed"),
    [
        pytest.param((1, 1, 1), Mixed(torch.float16, is_hidden=True), id="float16"),
        pytest.param((1, 1, 1), Mixed(torch.bfloat16, is_hidden=False, covers_backward=True), id="bfloat16"),
        pytest.param((1, 2, 1), Mixed(torch.float16, is_hidden=True), id="float16 on two ranks"),
    ],
)
MODULES = {module.__name__: module for module in (attention, layer_sweep, layers, messages, rules)}
# In these models one rounding moves a value across the kink of a ReLU or a maximum, and so changes a gradient by more.
SMOOTH = {
    "EdgeCNN": (lambda: models.EdgeCNN(FEATURES, 8, 2, act="tanh", aggr="mean"), "m(x, e)"),
    "GraphSAGE": (lambda: models.GraphSAGE(FEATURES, 8, 2, 4, jk="cat", norm="batch_norm", act="tanh"), "m(x, e)"),
}


def check(name, cases, axes, mixed, *args):
    """How many of the cases plain torch runs."""
    module, count = MODULES[name], 0
    with (
        mock.patch.object(module, "compare", partial(mixed_precision.compare, mixed)),
        mock.patch.object(layer_sweep, "torch", TorchOnDevice()),
        mock.patch.dict(getattr(module, "NAMES", {}), torch=TorchOnDevice()),
    ):
        for case in cases:
            with suppress(TorchRefuses):
                module.check(kept_grid(axes, None), case, *args)
                count += 1
    return count


def compare(module, name, cases, axes, mixed, *args):
    skip_if_unsupported(name)
    if not simulated_ranks.run(math.prod(axes), check, module.__name__, cases, axes, mixed, *args, triton=False)[0]:
        pytest.skip("Plain torch refuses it under autocast.")


@pytest.mark.parametrize("name", autocast.CASES)
@each_setting
def test_operation(axes, mixed, name):
    compare(rules, name, autocast.CASES[name], axes, mixed, "directed")


@pytest.mark.parametrize("name", layer_sweep.CASES)
@each_setting
def test_stock_layer(axes, mixed, name):
    compare(layer_sweep, name, [layer_sweep.CASES[name]], axes, mixed)


@pytest.mark.parametrize("name", [name for name, (_, call) in layers.CASES.items() if "adj_t" not in call])
@each_setting
def test_layer(axes, mixed, name):
    if "double" in name:
        pytest.skip("A product in float64 needs sparse tensors, which the simulated device lacks.")
    compare(layers, name, [SMOOTH.get(name, layers.CASES[name])], axes, mixed)


@pytest.mark.parametrize("name", [name for name, (_, call) in attention.CASES.items() if "adj_t" not in call])
@each_setting
def test_attention(axes, mixed, name):
    compare(attention, name, [attention.CASES[name]], axes, mixed, "directed")


@pytest.mark.parametrize("name", messages.CASES)
@each_setting
def test_messages(axes, mixed, name):
    compare(messages, name, [messages.CASES[name]], axes, mixed)
