"""The guard, with stand-ins for the Triton kernels."""

import sys
import warnings

import pytest
import sampler_cases
import torch
import triton_cases
from pass_cases import EVERY_STAGE, assert_pass_matches, random_operands
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from scalegnn_kernels import Csr, jit, randomness, row_pass
from scalegnn_kernels.attention import Operands, attend
from scalegnn_kernels.gpu import guard

PRODUCT, FORWARD, BACKWARD, *OTHERS = triton_cases.GUARDS


def check_pass(device):
    for _ in range(2):
        assert_pass_matches(random_operands((5, 7), device=device), **EVERY_STAGE)


BY_MODULE = {
    "cut": triton_cases.check_cut,
    "product": triton_cases.check_entry_dots,
    "permutation": triton_cases.check_permutation,
    "moments": triton_cases.check_moments,
    "normalising": triton_cases.check_normalising,
    "randomness": triton_cases.check_draws,
    "walking": triton_cases.check_draws,
    "neighbours": sampler_cases.check_neighbours,
    "growing": sampler_cases.check_growing,
    "transposing": sampler_cases.check_transposing,
    "masks": sampler_cases.check_masks,
    "maxima": triton_cases.check_maxima,
    "formulas": triton_cases.check_formulas,
    "gather": triton_cases.check_gather,
    "attention": triton_cases.check_attention,
}
CHECKS = {PRODUCT: triton_cases.check_product, FORWARD: check_pass, BACKWARD: check_pass}
CHECKS |= {guarded: BY_MODULE[guarded.name.partition(".")[0]] for guarded in OTHERS}
CHECKS[randomness.function._drop_in_triton] = triton_cases.check_dropout
each_kernel = pytest.mark.parametrize("guarded", CHECKS, ids=lambda guarded: guarded.name)


def stand_in(guarded):
    return lambda *args, **_: guarded.reference(*args)


@pytest.fixture(autouse=True)
def _guard_the_cpu(monkeypatch):
    monkeypatch.setattr(jit, "NUMBA_DEVICES", set())
    monkeypatch.setattr(guard, "TRITON_DEVICES", {"cpu"})
    for guarded in CHECKS:
        for name, value in (("kernel", stand_in(guarded)), ("checked", set()), ("failed", False)):
            monkeypatch.setattr(guarded, name, value)


def assert_falls_back_with_one_warning(guarded, reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        CHECKS[guarded]("cpu")
    (message,) = [str(warning.message) for warning in caught if "Triton" in str(warning.message)]
    assert guarded.name in message and reason in message


@each_kernel
def test_wrong_kernel_is_never_used(guarded):
    def wrong(*args, **_):
        result = guarded.reference(*args)
        (result if isinstance(result, torch.Tensor) else result[:2][-1]).view(-1)[-1] += 1
        return result

    guarded.kernel = wrong
    assert_falls_back_with_one_warning(guarded, "AssertionError")


@each_kernel
@pytest.mark.parametrize("good_calls", [0, 1])
def test_kernel_that_fails_during_or_after_its_check_is_replaced(guarded, good_calls):
    outcomes = [guarded.reference] * good_calls

    def failing(*args, **_):
        if not outcomes:
            raise RuntimeError("cannot compile")
        return outcomes.pop()(*args)

    guarded.kernel = failing
    assert_falls_back_with_one_warning(guarded, "cannot compile")


def test_missing_triton_is_replaced(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "scalegnn_kernels.product.gpu", raising=False)
    PRODUCT.kernel = None
    assert_falls_back_with_one_warning(PRODUCT, "ModuleNotFoundError")


def test_lack_of_memory_is_not_the_kernels_fault():
    def exhausted(*args, **_):
        raise torch.OutOfMemoryError

    FORWARD.kernel = exhausted
    with pytest.raises(torch.OutOfMemoryError):
        row_pass(torch.ones(2, 2))
    assert not FORWARD.failed


def test_each_variant_is_checked_once_without_disturbing_the_caller():
    inputs, state = (
        [torch.randn(shape, requires_grad=True) for shape in ((3, 4), (5, 4), (3, 6))],
        torch.get_rng_state(),
    )
    for x in inputs:
        checkpoint(row_pass, x, norm="layer", use_reentrant=False).sum().backward()
    assert [(len(guarded.checked), guarded.failed) for guarded in (FORWARD, BACKWARD)] == [(2, False)] * 2
    assert torch.equal(torch.get_rng_state(), state)


class Tf32(TorchDispatchMode):
    """Dense float32 products keep ten bits of each operand, as a GPU's do where TF32 is allowed."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_product = func in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default)
        if is_product and args[0].dtype == torch.float32 and args[0].layout == torch.strided:
            args = [(operand.view(torch.int32) & -(1 << 13)).view(torch.float32) for operand in args]
        return func(*args, **kwargs or {})


def test_sound_kernel_passes_its_check_where_tf32_is_allowed(monkeypatch):
    (guarded,) = [each for each in OTHERS if each.name == "attention.backward"]
    exact = guarded.reference

    def coarse(*args):
        with Tf32():
            return exact(*args)

    guarded.kernel = lambda *args, **_: exact(*args)
    monkeypatch.setattr(guarded, "reference", coarse)
    query, edge, projection = torch.randn(9, 2, 4), torch.randn(600, 3), torch.randn(2, 4, 3)
    matrix = Csr(torch.tensor([0] * 9 + [600]), torch.randint(9, (600,)), 9)
    attend(matrix, Operands(query.requires_grad_(), query, query, None, edge, projection)).out.sum().backward()
    assert guarded.checked and not guarded.failed
