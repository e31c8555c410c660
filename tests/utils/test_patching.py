"""A function that is decorated in place is so for all who hold it, and otherwise stays what it was."""

import inspect
import pickle
import sys
import threading
from contextlib import ExitStack
from types import ModuleType

import pytest
import torch
from torch import nn
from torch.nn.functional import l1_loss
from torch.testing import assert_close
from torchmetrics.functional import mean_squared_error

from lightning_scalegnn.session.patches import patch_autograd, patch_metric_results
from lightning_scalegnn.utils import metric_functions
from lightning_scalegnn.utils.brackets import Bracket, metric_result
from lightning_scalegnn.utils.patching import redirected


def scaled(value, factor=2, *, offset=1):
    return value * factor + offset


def negating(function):
    return lambda *args, **kwargs: -function(*args, **kwargs)


def test_a_redirected_function_keeps_its_defaults_and_its_source():
    held, signature, source = scaled, inspect.signature(scaled), inspect.getsource(scaled)
    with redirected([scaled], negating):
        assert [held(3), held(3, 1), held(value=3, offset=0)] == [-7, -4, -6]
        assert (inspect.signature(held), inspect.getsource(held)) == (signature, source)
        assert pickle.loads(pickle.dumps(held)) is held
        with redirected([scaled], negating):
            assert held(3) == 7
        assert held(3) == -7
    assert (held(3), vars(held), held.__kwdefaults__) == (7, {}, {"offset": 1})


def test_every_kind_of_parameter_is_passed_on():
    def listed(first, /, second=2, *rest, third=3, **others):
        return [first, second, *rest, third, others]

    with redirected([listed], Bracket()):
        assert listed(1, first=0) == [1, 2, 3, {"first": 0}]
        assert listed(1, 4, 5, third=6) == [1, 4, 5, 6, {}]


def doubling(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


def test_redirections_may_end_in_the_order_in_which_they_began():
    code = scaled.__code__
    with ExitStack() as first, ExitStack() as second:
        first.enter_context(redirected([scaled], negating))
        second.enter_context(redirected([scaled], doubling))
        assert scaled(3) == -14
        first.close()
        assert scaled(3) == 14
    assert (scaled(3), scaled.__code__) == (7, code)


def test_metrics_that_are_imported_after_a_run_are_patched_at_the_next(monkeypatch):
    patch_metric_results()
    module = ModuleType("torchmetrics.functional.late")
    module.bracket = metric_result
    exec("def compute_late():\n    return bracket.is_open", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    patch_metric_results()
    assert module.compute_late()
    assert module.compute_late in metric_functions.entry_points()


def test_a_bracket_is_open_on_one_thread_and_until_an_error():
    bracket, seen = Bracket(), []

    @bracket
    def work():
        bracket(lambda: None)()
        thread = threading.Thread(target=lambda: seen.append(bracket.is_open))
        thread.start()
        thread.join()
        seen.append(bracket.is_open)
        raise KeyError

    with pytest.raises(KeyError):
        work()
    assert [*seen, bracket.is_open] == [False, True, False]


def weighted(x: torch.Tensor):
    return l1_loss(x, x.flip(0), weight=x.abs())


@pytest.mark.filterwarnings("ignore")
def test_the_patched_loss_can_be_scripted():
    x = torch.randn(5, 3)
    assert_close(torch.jit.script(weighted)(x), ((x - x.flip(0)).abs() * x.abs()).sum() / x.abs().sum())
    assert_close(torch.jit.script(nn.L1Loss())(x, -x), 2 * x.abs().mean())


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("function", [weighted, torch.func.vmap(torch.sum), torch.func.grad(torch.sum)])
def test_what_is_patched_still_compiles_whole(function):
    patch_autograd()
    x = torch.randn(5, 3)
    assert_close(torch.compile(function, backend="eager", fullgraph=True)(x), function(x))


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
def test_a_function_compiles_whole_before_while_and_after_it_is_redirected():
    def compiled():
        torch.compiler.reset()
        return torch.compile(lambda x: scaled(x, offset=3), backend="eager", fullgraph=True)(torch.ones(())).item()

    assert compiled() == 5
    with redirected([scaled], negating):
        assert compiled() == -5
    assert compiled() == 5


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
def test_a_metric_that_serves_as_a_loss_compiles_whole_after_a_run():
    patch_metric_results()
    x = torch.randn(5)
    loss = torch.compile(lambda x: mean_squared_error(x, -x), backend="eager", fullgraph=True)
    assert_close(mean_squared_error(x, -x), 4 * x.square().mean())  # The bracket has been used on this thread.
    assert_close(loss(x), 4 * x.square().mean())
    assert not metric_result.is_open
