"""A message names the user's line, never generated code."""

import importlib.util
import sys

import pytest
import torch
import torch_geometric.nn as gnn

from lightning_scalegnn.layers.adapt import adapted
from lightning_scalegnn.tensor.fallback import GatherError
from support import graphs
from support.shards import make_grid, sharded_batch

pytestmark = pytest.mark.filterwarnings("ignore")
HERE = r"test_callsite\.py:\d+"


class Chain(gnn.Sequential):
    """PyG writes its `forward` into a module that is named after this one."""


def running_sum(h):
    return h.cumsum(0)


def strict_batch():
    return sharded_batch(graphs.directed(), make_grid((1, 1, 1), strict=True))


def imported(path, monkeypatch):
    path.parent.mkdir(exist_ok=True)
    path.write_text("def running_sum(h):\n    return h.cumsum(0)\n")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, path.stem, module)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize(
    "build",
    [
        lambda: torch.fx.symbolic_trace(running_sum),
        lambda: torch.jit.script(torch.fx.symbolic_trace(running_sum)),
        lambda: Chain("h", [(torch.nn.Softmax(1), "h -> h"), (torch.Tensor.cumsum, "h, 0 -> h")]),
    ],
    ids=["torch.fx", "scripted", "PyG's template"],
)
def test_generated_code_is_passed_over(build):
    layer = build()
    with adapted(layer), pytest.raises(GatherError, match=rf"`cumsum` at \S+{HERE} "):
        layer(strict_batch().x)


def test_a_file_that_is_named_like_generated_code_is_the_users(tmp_path, monkeypatch):
    with pytest.raises(GatherError, match=r"at \S+label_propagate\.py:2 "):
        imported(tmp_path / "label_propagate.py", monkeypatch).running_sum(strict_batch().x)


def test_a_line_in_an_installed_package_comes_with_the_users_own(tmp_path, monkeypatch):
    with pytest.raises(GatherError, match=rf"at \S+some_layers\.py:2 .* from \S+{HERE}\."):
        imported(tmp_path / "site-packages" / "some_layers.py", monkeypatch).running_sum(strict_batch().x)
