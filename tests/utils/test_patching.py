"""A function that is decorated in place is so for all who hold it, and otherwise stays what it was."""

import inspect
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.nn.functional import l1_loss
from torch.testing import assert_close

from lightning_scalegnn.session.patches import patch_autograd
from lightning_scalegnn.utils.brackets import Bracket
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
