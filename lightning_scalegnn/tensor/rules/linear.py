"""Products, and layers that treat each row as one item of a batch."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from lightning_scalegnn.comm.collectives import replicated_sum
from lightning_scalegnn.tensor.redistribute import share
from lightning_scalegnn.tensor.rules.autocast import without_autocast
from lightning_scalegnn.tensor.rules.registry import first_sharded, require, rule, sharded, wrap_dim
from lightning_scalegnn.tensor.sharded import ShardedTensor, is_in_place

Labels = Sequence[Hashable]


def contract(
    compute: Callable[..., Tensor], operands: Sequence[Tensor], labels: Sequence[Labels], output: Labels
) -> Tensor:
    """A product whose dims are labelled as in `einsum`. Summing over the sharded label ends in an all-reduce."""
    lead = first_sharded(*operands)
    pairs = list(zip(operands, labels, strict=True))
    label = next(own[lead.row_dim] for operand, own in pairs if operand is lead)
    dims = []
    for operand, own in pairs:
        require(operand.layout == torch.strided and len(own) == operand.ndim and own.count(label) <= 1)
        size = operand.size(own.index(label)) if label in own else None
        require(size in (None, lead.rows.length) or (size == 1 and label in output))
        dims.append(own.index(label) if size == lead.rows.length else None)
    local = compute(*(share(operand, lead.rows, dim) for operand, dim in zip(operands, dims, strict=True)))
    return lead.like(local, output.index(label)) if label in output else replicated_sum(local, lead.rows.group)


class Labelled(NamedTuple):
    """The operands of a product, the labels of their dims, and those of the result's."""

    operands: Sequence[Tensor]
    labels: Sequence[Labels]
    output: Labels


@rule("__matmul__ bmm dot matmul mm mv")
def matmul(func: Any, input: Tensor, other: Tensor) -> Tensor:
    return contract(func, *labelled_matmul(input, other))


def labelled_matmul(input: Tensor, other: Tensor) -> Labelled:
    left = [*range(2 - input.ndim, 0), "row", "inner"] if input.ndim > 1 else ["inner"]
    right = [*range(2 - other.ndim, 0), "inner", "column"] if other.ndim > 1 else ["inner"]
    output: list[Hashable] = [*range(2 - max(input.ndim, other.ndim), 0)]
    output += [label for label in ("row", "column") if label in (*left, *right)]
    return Labelled((input, other), (left, right), output)


@rule("__rmatmul__")
def reflected_matmul(func: Any, input: Tensor, other: Tensor) -> Tensor:
    return torch.matmul(other, input)


@rule("ger outer")
def outer(func: Any, input: Tensor, vec2: Tensor) -> Tensor:
    return contract(func, (input, vec2), ("i", "j"), "ij")


@rule("addmm addmm_ addmv addmv_ baddbmm baddbmm_")
def add_product(func: Any, input: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    with without_autocast() if is_in_place(func) else nullcontext():
        product = left @ right
    out = product * alpha if beta == 0 else torch.add(input if beta == 1 else input * beta, product, alpha=alpha)
    return input.copy_(out) if is_in_place(func) else out.to(product.dtype)


@rule("einsum")
def einsum(func: Any, equation: str, *operands: Any) -> Tensor:
    return contract(lambda *local: func(equation, *local), *labelled_einsum(equation, *operands))


def labelled_einsum(equation: str, *operands: Any) -> Labelled:
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    require(len(terms) == len(operands))

    def labels(term: str, spare: int) -> list[Hashable]:
        before, ellipsis, after = term.partition("...")
        return [*before, *range(-spare if ellipsis else 0, 0), *after]

    spares = [operand.ndim - len(term.replace("...", "")) for term, operand in zip(terms, operands, strict=True)]
    if not arrow:
        once = [letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1]
        output = "..." + "".join(sorted(once))
    own = [labels(term, spare) for term, spare in zip(terms, spares, strict=True)]
    return Labelled(operands, own, labels(output, max(spares)))


@rule("tensordot")
def tensordot(func: Any, a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    return contract(lambda *local: func(*local, dims), *labelled_tensordot(a, b, dims))


def labelled_tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Labelled:
    if isinstance(dims, Tensor):
        dims = dims.tolist() if dims.numel() > 1 else int(dims)
    if isinstance(dims, int):
        require(0 <= dims <= min(a.ndim, b.ndim))
        dims = range(-dims, 0), range(dims)
    require(len(dims) == 2 and all(isinstance(side, Sequence) for side in dims) and len(dims[0]) == len(dims[1]))
    left = list(range(a.ndim))
    right = list(range(a.ndim, a.ndim + b.ndim))
    for left_dim, right_dim in zip(*dims, strict=True):
        right[wrap_dim(right_dim, b.ndim)] = wrap_dim(left_dim, a.ndim)
    return Labelled((a, b), (left, right), [label for label in left + right if (label in left) != (label in right)])


@rule("F.linear")
def linear(func: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if isinstance(input, ShardedTensor) and input.row_dim < input.ndim - 1:
        return input.like(func(input.to_local(), share(weight, input.rows, None), share(bias, input.rows, None)))
    out = input @ weight.t()
    if bias is None:
        return out
    return out + (bias.to(out.dtype) if torch.is_autocast_enabled(out.device.type) else bias)


def _on_items(names: str, inputs: int, least_ndim: int) -> None:
    """Rules for functions whose first `inputs` arguments have the batch in dim 0, followed by weights."""

    @rule(names)
    def batched(func: Any, *args: Any, **kwargs: Any) -> Any:
        lead = sharded(args[0])
        require(lead.row_dim == 0 and lead.ndim >= least_ndim)
        items = tree_map(lambda tensor: share(tensor, lead.rows, 0), args[:inputs])
        rest, kwargs = tree_map(lambda tensor: share(tensor, lead.rows, None), (args[inputs:], kwargs))
        return lead.like(func(*items, *rest, **kwargs))


_on_items("bilinear gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell", 2, 2)
_on_items("F.group_norm F.local_response_norm", 1, 2)
_on_items("adaptive_avg_pool1d adaptive_max_pool1d avg_pool1d conv1d conv_transpose1d max_pool1d", 1, 3)
_on_items("adaptive_avg_pool2d adaptive_max_pool2d avg_pool2d conv2d conv_transpose2d max_pool2d", 1, 4)


@rule("torch.gru torch.lstm torch.rnn_relu torch.rnn_tanh")
def recurrent(func: Any, input: Tensor, state: Any, weights: Any, *options: Any) -> Any:
    require(len(options) == 6 and isinstance(options[0], bool))  # The other overload takes a packed sequence.
    _, _, dropout, training, _, batch_first = options
    input = sharded(input)
    require(input.row_dim == (0 if batch_first else 1) and not (dropout and training))
    state = tree_map(lambda tensor: share(tensor, input.rows, 1), state)
    out, *states = func(input.to_local(), state, [share(weight, input.rows, None) for weight in weights], *options)
    return input.like(out), *input.like(states, 1)


@rule("F.scaled_dot_product_attention")
def attention_within_rows(func: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    query = sharded(query)
    require(query.row_dim < query.ndim - 2 and query.ndim == key.ndim == value.ndim)
    require(options.get("attn_mask") is None and not options.get("dropout_p"))
    return query.like(func(*(share(t, query.rows, query.row_dim) for t in (query, key, value)), **options))


@rule("F.multi_head_attention_forward")
def heads_within_rows(func: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
    """For `[sequence, rows, features]`."""
    rows, padding, dropout = sharded(query).rows, options.pop("key_padding_mask"), args[7]
    require(query.ndim == 3 and not (dropout and options["training"]))
    require(all(options[name] is None for name in ("static_k", "static_v")))
    require(options["attn_mask"] is None or options["attn_mask"].ndim == 2)

    def local(tensor: Tensor, dim: int) -> Tensor:
        own = rows.executor.plain(share(tensor, rows, dim))
        return (
            own if rows.size else torch.cat([own, own.sum(dim, keepdim=True, dtype=own.dtype)], dim)
        )  # It needs a row.

    inputs = {id(tensor): tensor for tensor in (query, key, value)}
    inputs = {name: local(tensor, 1) for name, tensor in inputs.items()}
    args, options = tree_map(lambda weight: share(weight, rows, None), (args, options))
    options["key_padding_mask"] = None if padding is None else local(padding, 0)
    out, weights = func(inputs[id(query)], inputs[id(key)], inputs[id(value)], *args, **options)
    return ShardedTensor(out[:, : rows.size], rows, 1), None if weights is None else ShardedTensor(
        weights[: rows.size], rows
    )
