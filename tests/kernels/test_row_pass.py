import itertools

import pytest
import torch
import torch.nn.functional as F
from pass_cases import EVERY_STAGE, OPERANDS, assert_pass_matches, random_operands, separate_calls
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from scalegnn_kernels import ACTIVATIONS, column_moments, dropout, row_pass

SUBSETS = [names for size in range(5) for names in itertools.combinations(OPERANDS, size)]


@pytest.mark.parametrize("norm", [None, "layer", "rms"])
@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("p", [0, 0.3])
def test_every_choice_of_stages_matches_separate_calls(norm, activation, p, device):
    for names in SUBSETS:
        assert_pass_matches(random_operands((9, 21), names, device=device), norm=norm, activation=activation, p=p)


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (5, 1), (7, 16), (600, 47), (3, 1433)])
def test_awkward_shapes(shape, device):
    assert_pass_matches(random_operands(shape, device=device), **EVERY_STAGE)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_other_dtypes_are_rounded_once(dtype, device):
    assert_pass_matches(random_operands((40, 37), dtype=dtype, device=device), **EVERY_STAGE)


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.long)])
def test_narrow_input_meets_a_wide_residual(dtype):
    operands = random_operands((40, 37))
    operands["x"] = operands["x"].to(dtype)
    assert_pass_matches(operands, **EVERY_STAGE)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation_is_accurate_over_the_whole_range(activation, device):
    sizes = torch.cat([torch.logspace(-30, 30, 600), torch.linspace(0, 100, 5000)])
    x = torch.stack([sizes, -sizes]).to(device).requires_grad_()
    exact = x.detach().double().requires_grad_()

    got, expected = row_pass(x, activation=activation), getattr(F, activation)(exact)

    # A GPU's exponential first rounds a multiple of its argument. GELU may subtract two numbers near one.
    rtol = 2e-5 if device == "cuda" else 1e-6
    assert_close(got.double(), expected, rtol=rtol, atol=2e-6 if activation == "gelu" else 1e-30)
    assert_close(
        *(torch.autograd.grad(y.sum(), z)[0].double() for y, z in ((got, x), (expected, exact))), rtol=0, atol=2e-6
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_and_infinity_pass_as_in_torch(activation, device):
    x = torch.tensor([[torch.nan, -torch.inf, 0.0, 1.0 if activation == "gelu" else torch.inf]], device=device)
    assert_close(row_pass(x, activation=activation), getattr(F, activation)(x), equal_nan=True)


def test_slope_and_eps_are_used(device):
    x = torch.randn(4, 5, device=device)
    got = row_pass(x, norm="layer", eps=0.5, activation="leaky_relu", slope=0.2)
    assert_close(got, F.leaky_relu(F.layer_norm(x, (5,), eps=0.5), 0.2))


def test_layer_norm_survives_a_large_mean(device):
    x = torch.randn(8, 100, device=device) + 1000
    assert_close(row_pass(x, norm="layer").double(), F.layer_norm(x.double(), (100,)), rtol=0, atol=1e-3)


@pytest.mark.parametrize("p", [0.3, 1.0])
def test_dropout_has_the_bits_of_the_separate_call(p, device):
    x, keys = torch.randn(50, 77, device=device), torch.randint(-(2**62), 2**62, (50,), device=device)
    assert torch.equal(row_pass(x, p=p, seed=7, keys=keys), dropout(x, p, 7, keys))


@pytest.mark.parametrize("stages", [{}, {"p": 0.5}, {"norm": "layer", "activation": "tanh", "p": 0.5}])
@pytest.mark.parametrize("names", [OPERANDS, ("bias",)])
def test_second_derivatives(names, stages, device):
    operands, keys = random_operands((4, 3), names, torch.float64, device), torch.arange(4, device=device)

    def apply(*tensors):
        return row_pass(**dict(zip(operands, tensors, strict=True)), **stages, keys=keys)

    assert torch.autograd.gradgradcheck(apply, tuple(operands.values()))


def test_gradient_penalty_through_batch_norm_whose_weight_depends_on_the_input(device):
    def fused(x):
        mean, m2 = column_moments(x)
        return row_pass(x, bias=-mean, weight=(m2 / len(x) + 1e-5).rsqrt(), activation="silu")

    def penalised(apply):
        (grad,) = torch.autograd.grad(apply(x).square().sum(), x, create_graph=True)
        return grad, torch.autograd.grad(grad.square().sum(), x)

    x = torch.randn(30, 5, device=device, requires_grad=True)
    expected = penalised(lambda x: F.silu(F.batch_norm(x, None, None, training=True)))
    assert_close(penalised(fused), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("stages", [{}, {"activation": "sigmoid"}])
def test_result_may_be_written_in_place(stages, device):
    x = torch.randn(1100, 256, device=device, requires_grad=True)
    got, expected = row_pass(x, **stages).mul_(2), separate_calls(x, **stages) * 2
    assert_close(torch.autograd.grad(got.sum(), x), torch.autograd.grad(expected.sum(), x))


def test_linear_stages_keep_no_rows_and_the_residual_gets_the_gradient_itself(device):
    operands, saved = random_operands((6, 4), ("bias", "residual"), device=device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        out = row_pass(**operands, p=0.5, keys=torch.arange(6, device=device))
    grad = torch.ones_like(out)

    assert [tensor.dim() for tensor in saved] == [1]
    assert torch.autograd.grad(out, operands["residual"], grad)[0].data_ptr() == grad.data_ptr()


@pytest.mark.parametrize("name", ["x", *OPERANDS])
def test_gradient_of_one_operand_alone(name, device):
    operands = {
        key: tensor.detach().requires_grad_(key == name)
        for key, tensor in random_operands((6, 4), device=device).items()
    }
    grads = (
        torch.autograd.grad(apply(**operands).square().sum(), operands[name]) for apply in (row_pass, separate_calls)
    )
    assert_close(*grads)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_and_autocast_change_nothing(reentrant, device):
    x, keys = torch.randn(9, 20, device=device, requires_grad=True), torch.arange(9, device=device)

    def loss(x):
        return row_pass(x, **EVERY_STAGE, keys=keys).square().sum()

    with torch.autocast(device, torch.bfloat16):
        checkpoint(loss, x, use_reentrant=reentrant).backward()
    assert torch.equal(x.grad, torch.autograd.grad(loss(x), x)[0])


def test_column_sums_do_not_depend_on_the_threads():
    operands, results = random_operands((2000, 20)), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(torch.autograd.grad(row_pass(**operands, norm="rms").sum(), list(operands.values())))
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"norm": "batch"}, "'norm'"),
        ({"activation": "swish"}, "'activation'"),
        ({"bias": torch.zeros(2)}, "'bias'"),
        ({"residual": torch.zeros(1, 3)}, "'residual'"),
        ({"p": 0.5}, "'keys'"),
        ({"p": 0.5, "keys": torch.arange(3)}, "'x'"),
        ({"p": 2, "keys": torch.arange(2)}, "probability"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        row_pass(torch.zeros(2, 3), **arguments)
