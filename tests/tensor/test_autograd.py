"""Custom functions, hooks and modes keep a shard's gradient, or say that they cannot."""

import types

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.functional import l1_loss
from torch.utils.checkpoint import checkpoint

from lightning_scalegnn.session import patches
from support import graphs
from support.graphs import FEATURES
from support.shards import Cases, compare, make_grid, sharded_batch
from support.training import Classifier, assert_same, on_grid, on_plain_lightning


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, rows: rows.view_as(rows))
    backward = staticmethod(lambda ctx, grad: -grad)


class Power(torch.autograd.Function):
    forward = staticmethod(lambda rows, exponent=3: rows**exponent)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.exponent = inputs[1]

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.exponent * ctx.saved_tensors[0] ** (ctx.exponent - 1), None


def native_apply(function):
    """What `function.apply` is from torch 2.14 on, until it is patched."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)


def layers():
    return nn.ModuleDict({"lin": nn.Linear(FEATURES, FEATURES), "gat": gnn.GATv2Conv(FEATURES, 3, edge_dim=1)})


def in_inference_mode(m, b):
    with torch.inference_mode():
        scale = m.gat(b.x, b.edge_index).std().item()
    return scale * m.gat(b.x, b.edge_index)


def written_after_a_scatter(m, b):
    h, graph = m.lin(b.x), b.y % 2
    h += gnn.global_mean_pool(h, graph)[graph]
    rows = h[b.edge_index[0]]
    sums = torch.zeros_like(h).scatter_add_(0, b.edge_index[1, :, None].expand_as(rows), rows)
    return sums, rows.mul_(2)


def hooked_leaf(m, b):
    x = b.x.detach().requires_grad_()
    x.register_post_accumulate_grad_hook(lambda leaf: leaf.grad.div_(leaf.grad.norm()) is None or None)
    m.lin(x).tanh().sum().backward(inputs=[x])
    return x.grad


def reached_through_a_closure(m, b):
    x, weight = b.x.detach(), m.lin.weight.detach().requires_grad_()
    checkpoint(lambda weight: (x @ weight).tanh(), weight, use_reentrant=True).square().sum().backward()
    return weight.grad


CASES = Cases(
    {
        "a function that returns a view": lambda m, b: Reverse.apply(m.lin(b.x)),
        "a default argument": lambda m, b: Power.apply(m.lin(b.x)),
        "an argument by name": lambda m, b: Power.apply(m.lin(b.x), exponent=2),
        "reached through a closure": reached_through_a_closure,
        "attention in inference mode": in_inference_mode,
        "written after a scatter": written_after_a_scatter,
        "a weight as one feature": lambda m, b: m.gat(b.x, b.edge_index, b.edge_weight.view(-1, 1)),
        "a hook on a sharded leaf": hooked_leaf,
    },
    lambda grid, case: compare(grid, graphs.sample_of(graphs.directed()), case, layers),
)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("axes", [(1, 1, 1), (2, 1, 1)])
def test_case_equals_torch(name, axes):
    if name == "an argument by name" and torch.__version__ < "2.13":
        pytest.skip("this torch's `apply` takes no keywords")
    assert CASES.result(name, axes) == {}


class Identity(torch.autograd.Function):
    forward = staticmethod(lambda ctx, rows: rows)
    backward = staticmethod(lambda ctx, grad: grad)


@pytest.mark.parametrize("function", [Reverse, Identity])
def test_an_apply_that_escapes_the_patch_is_refused(function):
    x = sharded_batch(graphs.directed(), make_grid((1, 1, 1))).x.requires_grad_()
    with pytest.raises(RuntimeError, match=r"test_autograd.py:\d+.*stored before the run began"):
        native_apply(function)(x)


def test_stored_applies_are_found(monkeypatch):
    grid, script = make_grid((1, 1, 1)), types.ModuleType("script")
    monkeypatch.setitem(patches.sys.modules, "script", script)
    monkeypatch.setattr(patches, "_IS_APPLY_NATIVE", True)
    module = type("Layer", (nn.Module,), {"of_class": native_apply(Reverse)})()
    script.reverse = module.reverse = native_apply(Reverse)
    patches.patch_stored_applies(nn.Sequential(module))
    for reverse in (script.reverse, module.reverse, module.of_class):
        x = sharded_batch(graphs.directed(), grid).x.requires_grad_()
        reverse(x).sum().backward()
        assert (x.grad == -1).all()


def test_a_module_with_a_stored_apply_trains_as_on_one_device():
    def build():
        module = Classifier()
        # As `Reverse.apply` was before the first run of this process.
        stored = native_apply(Reverse) if patches._IS_APPLY_NATIVE else Reverse.apply
        module.net.first.reverse = stored
        module.net.first.register_forward_hook(lambda layer, _, out: layer.reverse(out))
        return module

    assert_same(on_grid((2, 1, 1), build, graphs.directed()), on_plain_lightning(build, graphs.directed()))


def test_a_hook_after_accumulation_sees_the_whole_gradient():
    def build():
        module = Classifier()
        for parameter in module.parameters():
            parameter.register_post_accumulate_grad_hook(lambda p: F.hardtanh_(p.grad, -0.005, 0.005) is None or None)
        return module

    assert_same(on_grid((2, 1, 1), build, graphs.directed()), on_plain_lightning(build, graphs.directed()))


def test_torchs_own_code_gets_the_real_node():
    h = nn.Linear(FEATURES, 3)(sharded_batch(graphs.directed(), make_grid((1, 1, 1))).x)
    assert get_gradient_edge(h).node is h.to_local().grad_fn
    assert h.grad_fn is not h.to_local().grad_fn


def test_a_loss_that_was_imported_by_name_keeps_its_weight():
    def loss(_, batch):
        return l1_loss(batch.x, batch.x.flip(1), None, None, "mean", batch.x.detach().relu())

    assert compare(make_grid((1, 1, 1)), graphs.sample_of(graphs.directed()), loss) == {}
