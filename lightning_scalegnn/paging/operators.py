"""How torch's operators run on paged tensors. One that has no chunked form runs on the whole of them."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

from lightning_scalegnn.paging import indexing
from lightning_scalegnn.paging.chunks import Placing, add_widely, in_chunks
from lightning_scalegnn.paging.offloader import Offloader
from lightning_scalegnn.paging.paged import OPERATORS, Paged, backing, loaded
from lightning_scalegnn.utils.units import format_bytes

Rule = TypeVar("Rule", bound=Callable[..., object])
aten = torch.ops.aten
_NOTABLE_BYTES = 1 << 20  # A smaller tensor is not worth a warning, whatever the budget.
_FILLS = {"zeros": 0, "ones": 1}
_COMBINE: dict[str, Placing] = {"sum": add_widely, "nansum": add_widely, "any": torch.logical_or}
_COMBINE |= {"all": torch.logical_and, "amax": torch.maximum, "amin": torch.minimum}
_PRODUCTS = {"mm": "mk,kn,mn", "bmm": "bmk,bkn,bmn", "mv": "mk,k,m", "dot": "k,k,"}


def operators(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        OPERATORS.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _name(func: OpOverload) -> str:
    return func.overloadpacket.__name__


def _bound(func: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> dict[str, Any]:
    arguments = func._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    return {argument.name: given.get(argument.name, argument.default_value) for argument in arguments}


def _tensors(*arguments: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]


def _longest(shape: Sequence[int]) -> int:
    return max(range(len(shape)), key=shape.__getitem__)


def _cut(
    offloader: Offloader,
    func: OpOverload,
    args: Sequence[object],
    kwargs: dict[str, object],
    dim_of: Callable[[Tensor], int | None],
    placings: Placing | list[Placing],
    row_bytes: int = 0,
) -> Any:
    """`dim_of` tells along which dim a tensor among the arguments is cut, if it is."""
    leaves, structure = tree_flatten((args, kwargs))
    dims = [dim_of(leaf) if isinstance(leaf, Tensor) else None for leaf in leaves]
    in_place = func._schema.is_mutable
    if any(argument.is_out for argument in func._schema.arguments) or (in_place and dims[0] is None):
        return _on_whole(offloader, func, *args, **kwargs)

    def on_chunk(*chunks: object) -> Sequence[Tensor | None]:
        args, kwargs = tree_unflatten(chunks, structure)
        out = func(*args, **kwargs)
        if in_place:
            return ()
        return out if isinstance(out, tuple) else (out,)

    placings = placings if isinstance(placings, list) else [placings] * len(func._schema.returns)
    results = in_chunks(offloader, on_chunk, leaves, dims, [] if in_place else placings, row_bytes, in_place)
    if in_place:
        return args[0]
    return results[0] if len(results) == 1 else tuple(results)


def _on_whole(offloader: Offloader, func: OpOverload, *args: object, **kwargs: object) -> Any:
    """Integer results are lists of rows, such as `nonzero` makes. They stay plain."""
    tensors = [tensor for tensor in _tensors(args, kwargs) if isinstance(tensor, Paged)]
    largest = max((tensor.nbytes for tensor in tensors if tensor.is_floating_point()), default=0)
    if largest > max(offloader.budget, _NOTABLE_BYTES) and _name(func) not in offloader.warned_of:
        offloader.warned_of.add(_name(func))
        warnings.warn(
            f"`{_name(func)}` cannot run in chunks for these arguments, so it takes a whole tensor of "
            f"{format_bytes(largest)}, which is more than `memory_budget`. The result is exact.",
            stacklevel=2,
        )
    visitors = {id(tensor): offloader.load(tensor.backing) for tensor in tensors}
    plain_args, plain_kwargs = tree_map_only(Paged, lambda tensor: visitors[id(tensor)], (args, kwargs))
    out, written = func(*plain_args, **plain_kwargs), {}
    for argument, value in zip(func._schema.arguments, _bound(func, args, kwargs).values(), strict=True):
        if argument.alias_info is not None and argument.alias_info.is_write:
            for tensor in _tensors(value):
                written[id(visitors.get(id(tensor), tensor))] = tensor
                if isinstance(tensor, Paged):
                    offloader.store(tensor.backing, visitors[id(tensor)])

    def result(tensor: Tensor) -> Tensor:
        if id(tensor) in written:
            return written[id(tensor)]
        is_data = tensor.is_floating_point() and tensor.layout == torch.strided and tensor.device == offloader.device
        return Paged(offloader.keep(tensor), offloader) if is_data else tensor

    out = tree_map_only(Tensor, result, out)
    offloader.flush(*(tensor.backing for tensor in tensors))
    return out


def _other(offloader: Offloader, func: OpOverload, *args: Any, **kwargs: object) -> object:
    if func.is_view:
        return _view(offloader, func, *args, **kwargs)
    if torch.Tag.inplace_view in func.tags:
        alias = args[0].backing.detach()  # Other paged tensors may hold the same object.
        args[0].backing = func(alias, *tree_map(backing, args[1:]), **kwargs)
        return return_and_correct_aliasing(func, args, kwargs, args[0])
    is_pointwise = torch.Tag.pointwise in func.tags and _name(func) != "equal"
    return (_pointwise if is_pointwise else _on_whole)(offloader, func, *args, **kwargs)


OPERATORS[None] = _other


@operators("_unsafe_view")
def _view(offloader: Offloader, func: OpOverload, input: object, *args: object, **kwargs: object) -> object:
    return tree_map_only(Tensor, lambda view: Paged(view, offloader), func(backing(input), *args, **kwargs))


@operators("""
    _prelu_kernel _prelu_kernel_backward clone copy_ elu elu_ elu_backward fill_ floor_divide gelu gelu_ gelu_backward
    hardsigmoid_backward hardswish hardswish_backward hardtanh_ hardtanh_backward leaky_relu leaky_relu_
    leaky_relu_backward masked_fill masked_fill_ mish_backward rsub softplus_backward softshrink_backward zero_
    binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits huber_loss huber_loss_backward
    mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward soft_margin_loss soft_margin_loss_backward
    _to_copy
""")
def _pointwise(offloader: Offloader, func: OpOverload, *args: object, **kwargs: object) -> Any:
    tensors = _tensors(args, kwargs)
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
    if isinstance(device := kwargs.get("device"), torch.device) and device.type != offloader.device.type:
        return func(backing(args[0]), **kwargs)
    if math.prod(shape) <= 1 or _bound(func, args, kwargs).get("reduction"):
        return _on_whole(offloader, func, *args, **kwargs)
    dim = _longest(shape) - len(shape)

    def dim_of(tensor: Tensor) -> int | None:
        return tensor.ndim + dim if tensor.ndim >= -dim and tensor.size(dim) == shape[dim] else None

    row_bytes = math.prod(shape) // shape[dim] * max(tensor.itemsize for tensor in tensors)
    return _cut(offloader, func, args, kwargs, dim_of, len(shape) + dim, row_bytes)


@operators("_conj _neg_view")
def _flagged(offloader: Offloader, func: OpOverload, input: Tensor) -> Tensor:
    """torch would only set a flag on a view, which nothing below a paged tensor reads."""
    return _pointwise(offloader, aten._conj_physical.default if _name(func) == "_conj" else aten.neg.default, input)


@operators("add")
def _add(offloader: Offloader, func: OpOverload, input: Any, other: Any, *args: object, **kwargs: object) -> object:
    """Autograd sums paged gradients out of place. A CPU can write such a sum straight to where it stays."""
    is_alike = all(isinstance(t, Paged) and (t.shape, t.dtype) == (input.shape, input.dtype) for t in (input, other))
    if args or kwargs or not (is_alike and input.is_cpu and input.is_contiguous() and input.numel() > 1):
        return _pointwise(offloader, func, input, other, *args, **kwargs)

    def on_chunk(out: Tensor, left: Tensor, right: Tensor) -> tuple[()]:
        torch.add(left, right, out=out)
        return ()

    out = offloader.empty(input.shape, input.dtype)
    in_chunks(offloader, on_chunk, (out, input, other), [_longest(out.shape)] * 3, [], writes_first=True)
    return Paged(out, offloader)


@operators("add_")
def _add_in_place(offloader: Offloader, func: OpOverload, input: Tensor, other: Tensor, **kwargs: Any) -> object:
    """With `sparse_mask`, it is how optimizers touch just the rows of a sparse gradient."""
    if not getattr(other, "is_sparse", False):
        return _pointwise(offloader, func, input, other, **kwargs)
    if other.sparse_dim() != 1:
        return _on_whole(offloader, func, input, other, **kwargs)
    return input.index_add_(0, other._indices()[0], other._values(), **kwargs)


@operators("sparse_mask")
def _sparse_mask(offloader: Offloader, func: OpOverload, input: Tensor, mask: Tensor) -> Tensor:
    if not mask.is_sparse or mask.sparse_dim() != 1:
        return _on_whole(offloader, func, input, mask)
    rows = mask._indices()
    values = loaded(input.index_select(0, rows[0]))
    return torch.sparse_coo_tensor(rows, values, mask.shape, is_coalesced=mask.is_coalesced(), check_invariants=False)


@operators("empty_like full_like new_empty new_empty_strided new_full new_ones new_zeros ones_like zeros_like")
def _new(offloader: Offloader, func: OpOverload, input: Tensor, *args: object, **kwargs: object) -> Tensor:
    given = _bound(func, (input, *args), kwargs)
    shape, dtype, strides = given.get("size", input.shape), given["dtype"] or input.dtype, given.get("stride")
    is_elsewhere = (given["device"] or offloader.device).type != offloader.device.type
    if is_elsewhere or given["layout"] not in (None, torch.strided):
        return func(torch.empty_like(input.backing, device="meta"), *args, **kwargs)  # type: ignore[attr-defined]
    if strides is not None:
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0
        return Paged(offloader.empty([span], dtype).as_strided(shape, strides), offloader)
    out = Paged(offloader.empty(shape, dtype), offloader)
    fill = next((value for word, value in _FILLS.items() if word in _name(func)), given.get("fill_value"))
    return out if fill is None else out.fill_(fill)


@operators("select_backward slice_backward")
def _view_backward(offloader: Offloader, func: OpOverload, grad: Tensor, shape: list[int], *where: int) -> Tensor:
    out = grad.new_zeros(shape)
    getattr(aten, _name(func).removesuffix("_backward"))(out, *where).copy_(grad)
    return out


@operators("""
    _log_softmax _log_softmax_backward_data _softmax _softmax_backward_data all amax amin any argmax argmin cumprod
    cumsum glu glu_backward kthvalue linalg_vector_norm logsumexp max mean median min nansum prod sort std std_mean sum
    topk var var_mean
""")
def _along(offloader: Offloader, func: OpOverload, *args: object, **kwargs: object) -> object:
    """Cut along another dim than `dim`; or, for a reduction that can be finished later, along that one."""
    given, lead = _bound(func, args, kwargs), _tensors(args, kwargs)[0]
    if lead.numel() <= 1 or "other" in given:
        return (_pointwise if "other" in given else _on_whole)(offloader, func, *args, **kwargs)
    named = given.get("dim")
    dims = {d % lead.ndim for d in ([named] if isinstance(named, int) else named or range(lead.ndim))}
    dim = _longest(lead.shape)
    if dim in dims and _name(func) not in _COMBINE:
        others = [1 if d in dims else size for d, size in enumerate(lead.shape)]
        # Slices across the longest dim lie all over the memory, so they would all be mapped at once.
        if max(others) <= 1 or lead.size(dim) > offloader.chunk_bytes // (4 * lead.itemsize) or dim < _longest(others):
            return _on_whole(offloader, func, *args, **kwargs)
        dim = _longest(others)
    placing: Placing = dim - (0 if given.get("keepdim", True) else sum(d < dim for d in dims))
    placing = _COMBINE[_name(func)] if dim in dims else placing
    if any(t.ndim == lead.ndim and t.size(dim) != lead.size(dim) for t in _tensors(args, kwargs)):
        return _on_whole(offloader, func, *args, **kwargs)
    index = given.get("index") if _name(func).startswith("index") else None

    def dim_of(tensor: Tensor) -> int | None:
        return dim if tensor.ndim == lead.ndim and tensor is not index else None

    return _cut(offloader, func, args, kwargs, dim_of, placing)


@operators("cat stack")
def _join(offloader: Offloader, func: OpOverload, tensors: list[Tensor], dim: int = 0) -> Tensor:
    twin = func([torch.empty(t.shape, dtype=t.dtype, device="meta") for t in tensors], dim)
    parts = [t.unsqueeze(dim) for t in tensors] if _name(func) == "stack" else [t for t in tensors if t.numel()]
    if twin.numel() and (long := _longest(twin.shape)) != dim % twin.ndim:
        return _cut(offloader, aten.cat.default, (parts, dim), {}, lambda _: long, long).to(twin.dtype)
    out = Paged(offloader.empty(twin.shape, twin.dtype), offloader)
    if twin.numel():
        for place, part in zip(out.split([part.size(dim) for part in parts], dim), parts, strict=True):
            place.copy_(part)
    return out


@operators(" ".join(_PRODUCTS))
def _product(offloader: Offloader, func: OpOverload, left: Tensor, right: Tensor, **kwargs: object) -> Any:
    first, second, result = _PRODUCTS[_name(func)].split(",")
    sizes = dict(zip(first + second, (*left.shape, *right.shape), strict=False))
    label = max(sizes, key=sizes.__getitem__)
    if kwargs or not all(sizes.values()) or tuple(sizes[letter] for letter in first) != left.shape:
        return _on_whole(offloader, func, left, right, **kwargs)
    dims = [labels.index(label) if label in labels else None for labels in (first, second)]
    others = math.prod(sizes[letter] for letter in result if letter != label)
    row_bytes = others * left.itemsize if label in result else 0
    placing = result.index(label) if label in result else add_widely
    return in_chunks(offloader, lambda *pair: [func(*pair)], (left, right), dims, [placing], row_bytes)[0]


@operators("addmm")
def _add_product(offloader: Offloader, func: OpOverload, input: Tensor, *factors: Tensor, **kwargs: float) -> Tensor:
    if kwargs:
        return _on_whole(offloader, func, input, *factors, **kwargs)
    return _product(offloader, aten.mm.default, *factors).add_(input)


@operators("""
    embedding multi_margin_loss multi_margin_loss_backward native_layer_norm native_layer_norm_backward
    nll_loss_backward nll_loss_forward
""")
def _on_items(offloader: Offloader, func: OpOverload, *args: object, **kwargs: object) -> object:
    """Operators with a batch of items in dim 0, and weights."""
    given, name = _bound(func, args, kwargs), _name(func)
    is_summed = given.get("reduction") == 2
    names = ("input", "self", "target", "indices", "mean", "rstd", *(() if is_summed else ("grad_out", "grad_output")))
    items = [given[name] for name in names if name in given]
    least = len(given.get("normalized_shape", ())) + 1 + ("loss" in name)
    if items[0].ndim < least or given.get("reduction") == 1:
        return _on_whole(offloader, func, *args, **kwargs)
    placings: Placing | list[Placing] = 0
    if name == "native_layer_norm_backward":
        placings = [0, add_widely, add_widely]
    elif name == "nll_loss_forward":
        placings = [add_widely if is_summed else 0, add_widely]
    row_bytes = items[0][:1].numel() * given["weight"][:1].nbytes if name == "embedding" else 0
    dims = {id(item): 0 for item in items}
    return _cut(offloader, func, args, kwargs, lambda tensor: dims.get(id(tensor)), placings, row_bytes)


@operators("embedding_dense_backward")
def _embedding_backward(
    offloader: Offloader, func: OpOverload, grad: Tensor, index: Tensor, length: int, padding: int, scales: bool
) -> object:
    if scales:
        return _on_whole(offloader, func, grad, index, length, padding, scales)
    out = Paged(offloader.empty((length, grad.size(-1)), grad.dtype), offloader).zero_()
    out.index_add_(0, index.reshape(-1), grad.reshape(-1, grad.size(-1)))
    if padding >= 0:
        out[padding].zero_()
    return out


@operators("log_sigmoid_forward")
def _log_sigmoid(offloader: Offloader, func: OpOverload, input: Tensor) -> tuple[Tensor, Tensor]:
    return aten.softplus(input, -1), input.new_empty(0)


@operators("log_sigmoid_backward")
def _log_sigmoid_backward(offloader: Offloader, func: OpOverload, grad: Tensor, input: Tensor, _: Tensor) -> Tensor:
    return input.neg().sigmoid_().mul_(grad)


@operators("constant_pad_nd")
def _pad(offloader: Offloader, func: OpOverload, input: Tensor, pad: list[int], *value: float) -> Tensor:
    if input.numel() == 0 or (dim := _longest(input.shape)) >= input.ndim - len(pad) // 2:
        return _on_whole(offloader, func, input, pad, *value)
    return _cut(offloader, func, (input, pad, *value), {}, lambda _: dim, dim)


def _as_list(index: Tensor, dim: int, like: Tensor) -> Tensor | None:
    """A `gather` or `scatter` index that names whole rows, as a flat list."""
    others = [d for d in range(index.ndim) if d != dim]
    is_broadcast = all(index.size(d) == like.size(d) and (index.size(d) == 1 or index.stride(d) == 0) for d in others)
    return index[tuple(slice(None) if d == dim else 0 for d in range(index.ndim))] if is_broadcast else None


@operators("gather index_select")
def _take(offloader: Offloader, func: OpOverload, input: Tensor, dim: int, index: Tensor, **kwargs: object) -> object:
    if input.numel() and index.numel() and index.ndim:
        rows = index if _name(func) == "index_select" else _as_list(index, dim % input.ndim, input)
        if rows is not None and max(input.size(dim), len(rows)) >= max(input.shape) and "out" not in kwargs:
            return indexing.take(offloader, input, dim % input.ndim, rows)
        return _along(offloader, func, input, dim, index, **kwargs)
    return _on_whole(offloader, func, input, dim, index, **kwargs)


@operators("""
    index_add index_add_ index_copy index_copy_ scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_
""")
def _write(
    offloader: Offloader, func: OpOverload, input: Tensor, dim: int, index: Tensor, *rest: Any, **kwargs: object
) -> object:
    source, *args = rest
    if func is aten.scatter.value and index.numel():
        source = torch.full((), source, dtype=input.dtype, device=input.device).expand(index.shape)
        func = aten.scatter.src
    name, given = _name(func), _bound(func, (input, dim, index, source, *args), kwargs)
    rows, replaces = None, given.get("include_self") is False
    if isinstance(source, Tensor) and source.numel() and source.ndim and index.ndim and "out" not in kwargs:
        rows = index if name.startswith("index") else _as_list(index, dim % input.ndim, input)
    if rows is None or (name.startswith("scatter") and source.shape != index.shape):
        return _along(offloader, func, input, dim, index, source, *args, **kwargs)
    if max(input.size(dim), len(rows)) < max(input.shape):
        return _along(offloader, func, input, dim, index, source, *args, **kwargs)
    if given.get("reduce") in ("mean", "prod") or (replaces and given["reduce"] == "sum"):
        return _on_whole(offloader, func, input, dim, index, source, *args, **kwargs)
    out = input if name.endswith("_") else _pointwise(offloader, aten.clone.default, input)
    if replaces:  # Any one of a row's values is a valid start for their maximum.
        indexing.write(offloader, out, dim, rows, source, lambda into, at, new: into.index_copy_(0, at.long(), new))
        kwargs = kwargs | {"include_self": True}

    def combine(target: Tensor, at: Tensor, values: Tensor) -> None:
        at = at if name.startswith("index") else at.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
        getattr(target, name.rstrip("_") + "_")(0, at, values, *args, **kwargs)

    indexing.write(offloader, out, dim, rows, source, combine)
    return out


def _one_list(input: Tensor, indices: list[Tensor | None]) -> Tensor | None:
    """The positions, if a single flat list or mask indexes one dim."""
    index = indices[-1]
    if any(other is not None for other in indices[:-1]) or index is None or index.ndim != 1:
        return None
    size, index = input.size(len(indices) - 1), backing(index)
    if index.dtype == torch.bool:
        return index.nonzero().squeeze(1) if len(index) == size else None
    lowest, highest = index.aminmax() if len(index) else (-1, 0)
    return index if lowest >= 0 and highest < size else None


@operators("index")
def _index(offloader: Offloader, func: OpOverload, input: Tensor, indices: list[Tensor | None]) -> object:
    if (index := _one_list(input, indices)) is None:
        return _on_whole(offloader, func, input, indices)
    return _take(offloader, aten.index_select.default, input, len(indices) - 1, index)


@operators("_index_put_impl_ index_put index_put_")
def _index_put(
    offloader: Offloader, func: OpOverload, input: Tensor, indices: list[Tensor | None], values: Tensor, *flags: bool
) -> object:
    if (index := _one_list(input, indices)) is None or values.ndim > input.ndim or values.device != input.device:
        return _on_whole(offloader, func, input, indices, values, *flags)
    dim = len(indices) - 1
    values = values.expand(*input.shape[:dim], len(index), *input.shape[dim + 1 :])
    name = "index_add" if _bound(func, (input, indices, values, *flags), {})["accumulate"] else "index_copy"
    write = getattr(aten, f"{name}_" if _name(func).endswith("_") else name).default
    return _write(offloader, write, input, dim, index.long(), values)
