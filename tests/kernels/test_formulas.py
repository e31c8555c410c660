"""Generated kernels against the torch calls that they were traced from."""

import formula_cases
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from scalegnn_kernels import row_pass
from scalegnn_kernels.formulas import FormulaInput, FormulaOutput, elementwise, evaluate, gradient_of, trace


@pytest.mark.parametrize("name", formula_cases.CASES)
def test_a_formula_and_two_derivatives_match_torch(name, device):
    formula_cases.check(name, device)


@pytest.mark.parametrize("name", ["tensor product", "sums twice"])
def test_double_precision_for_each_edge_on_one_thread(name, device):
    torch.set_num_threads(1)
    formula_cases.check(name, device, torch.float64, is_summed=False)


@pytest.mark.parametrize("num_edges", [0, 1, 700])
def test_any_number_of_edges(num_edges, device):
    formula_cases.check("overlapping", device, num_edges=num_edges)


def test_a_tensor_product_has_its_lanes_along_the_channels():
    formula = trace(formula_cases.tensor_product, [(1, 48), (1, 4), (1, 48), (3, 3, 3)])
    assert [store.columns.lanes for store in formula.stores] == [12] * 8


@pytest.mark.parametrize(
    "function",
    [
        torch.cos,
        torch.detach,
        torch.Tensor.float,
        lambda x: x**0.5,
        lambda x: x * float("inf"),
        lambda x: x + torch.ones(4),
        lambda x: torch.div(x, 2, rounding_mode="floor"),
        lambda x: x.sum(1, dtype=torch.float32),
    ],
)
def test_anything_but_arithmetic_has_no_formula(function):
    assert trace(function, [(1, 4)]) is None


def test_an_operand_of_zeros_is_not_read_and_has_a_gradient(device):
    formula = trace(lambda x, zeros: (x + zeros) * x, [(1, 8)] * 2, zeros=[1])
    x, grad = torch.randn(2, 5, 8, device=device)
    gradient = gradient_of(formula, (False, True), (True,))
    _, got = evaluate(gradient, 5, [FormulaInput(x), None, FormulaInput(grad)], [None, FormulaOutput((5, 8))])
    assert_close(got, grad * x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("function", [torch.exp, torch.sigmoid])
def test_exponentials_are_accurate_over_the_whole_range(function, dtype):
    special = torch.tensor([float("nan"), float("inf"), -float("inf"), 0.0, 1e30, -1e30, 88.7])
    x = torch.cat([torch.linspace(-800, 800, 14_993), special]).to(dtype).view(-1, 15)
    [got] = evaluate(trace(function, [(1, 15)]), len(x), [FormulaInput(x)], [FormulaOutput(x.shape)])
    limits = torch.finfo(dtype)
    assert_close(got, function(x.double()).to(dtype), rtol=3 * limits.eps, atol=limits.tiny, equal_nan=True)


@pytest.mark.parametrize("shape", [(16, 12), (7, 9)])
@pytest.mark.parametrize("activation", elementwise.ACTIVATIONS)
def test_an_activations_higher_derivatives_are_formulas(activation, shape, device, monkeypatch):
    def derivatives(function):
        found = [function(x)]
        for _ in range(3):
            found += torch.autograd.grad(found[-1].square().sum(), x, create_graph=True)
        return found

    monkeypatch.setattr(elementwise, "LEAST_VALUES", 1)
    x = torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
    got = derivatives(lambda x: row_pass(x, activation=activation))
    assert "OnRows" in got[1].grad_fn.name()
    assert_close(got, derivatives(elementwise.ACTIVATIONS[activation]))


STEPS = [
    lambda a, b: a * b,
    lambda a, b: a - 2 * b,
    lambda a, b: a.transpose(1, 2).reshape(a.shape) * b,
    lambda a, b: a.sum(1, keepdim=True) + b,
    lambda a, b: a.sum(2, keepdim=True) * b,
    lambda a, b: torch.cat([a[:, :, 1:], b[:, :, :1]], 2),
    lambda a, b: torch.cat([a[:, ::2], b[:, 1::2]], 1),
    lambda a, b: a / (1 + b * b),
]


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.sampled_from([2, 3, 5, 18]), st.integers(2, 20), st.lists(st.sampled_from(STEPS), min_size=1, max_size=4))
def test_any_program_on_any_shape(height, width, steps):
    def function(a, b):
        for step in steps:
            a, b = step(a, b), a
        return a

    shape = (3, height, width)
    a, b, grad = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for _ in range(3))
    formula = trace(function, [(1, height, width)] * 2)
    expected = function(a, b)
    assert_close(evaluate(formula, 3, [FormulaInput(a), FormulaInput(b)], [FormulaOutput(shape)]), [expected])
    gradient = gradient_of(formula, (True, True), (True,))
    got = evaluate(gradient, 3, [FormulaInput(a), FormulaInput(b), FormulaInput(grad)], [FormulaOutput(shape)] * 2)
    assert_close(got, list(torch.autograd.grad(expected, [a, b], grad, materialize_grads=True)))
