"""Autograd's interface, forwarded to the local tensors."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_scalegnn.lazy import before_write, saving_for_writes
from lightning_scalegnn.tensor import mirror
from lightning_scalegnn.tensor.fallback import gather_tier
from lightning_scalegnn.tensor.layout import Layout
from lightning_scalegnn.tensor.redistribute import gather_rows, share, whole
from lightning_scalegnn.tensor.rules.registry import rule, sharded
from lightning_scalegnn.tensor.sharded import RULES, ShardedTensor, in_order_of
from lightning_scalegnn.utils.callsite import callsite
from scalegnn_kernels.autograd import stored


@rule("is_leaf output_nr requires_grad retains_grad")
def of_local(func: Any, input: ShardedTensor) -> Any:
    return func(input.to_local())


class _Node:
    """A sharded tensor's `grad_fn`. Its hooks would get one rank's rows, perhaps of several fused operations."""

    def __init__(self, node: Any) -> None:
        self._node = node

    def __getattr__(self, name: str) -> Any:
        if name in ("register_hook", "register_prehook"):
            raise RuntimeError(
                f"At {callsite()}, a hook on a sharded tensor's `grad_fn` would get only one rank's rows. Use the "
                "tensor's own `register_hook`, or a module's `register_full_backward_hook`."
            )
        return getattr(self._node, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._node)

    def __eq__(self, other: object) -> bool:
        return self._node is getattr(other, "_node", other)

    def __hash__(self) -> int:
        return hash(self._node)

    def __repr__(self) -> str:
        return repr(self._node)


@rule("grad_fn")
def node_of(func: Any, input: ShardedTensor) -> Any:
    node = func(input.to_local())
    return None if node is None else _Node(node)


def node_for_engine(find: Callable[[Any], Any], tensor: Any) -> Any:
    """In place of `find`, by which torch's own code gets a tensor's node. The engine takes only the real one."""
    if isinstance(tensor, ShardedTensor) and (tensor.taps or tensor.selections):
        raise RuntimeError(
            f"At {callsite()}, a tensor was used without being stored whole, so no single node of autograd gets its "
            "whole gradient. Pass the tensor itself to `torch.autograd.grad`, or ask right after it is made."
        )
    node = find(tensor)
    return node._node if type(node) is _Node else node


@rule("requires_grad_")
def on_local(func: Any, input: ShardedTensor, *args: Any, **kwargs: Any) -> Any:
    out = input.like(func(input.to_local(), *args, **kwargs))
    _after_requires_grad(input)
    return out


def _set_requires_grad(func: Any, input: ShardedTensor, value: bool) -> None:
    _set(func, input, value)
    _after_requires_grad(input)


def _after_requires_grad(input: ShardedTensor) -> None:
    if input.to_local().requires_grad and input.rows.nodes.tensor_class is None:
        input.rows.grid.run.differentiated_edges = 0
    for link in input.mirrors:
        link.connect()


@rule("detach_")
def detach_in_place(func: Any, input: ShardedTensor) -> Tensor:
    local = input.to_local()
    # torch refuses a view, which the local tensor may be where the whole one is not.
    input._local = local.detach_() if local._base is None else local.detach()
    input.node = None
    return input


def _pieces(tensor: Any) -> list[Tensor]:
    """The tensors that autograd knows this one by: its rows, selections computed without them, and its taps."""
    if not isinstance(tensor, ShardedTensor):
        return [tensor]
    return [tensor.to_local(), *(rows for _, rows in tensor.selections), *(tap.zeros for tap in tensor.taps)]


def _wanted_pieces(tensor: Any) -> list[Tensor]:
    """`_pieces`, whose gradients backward computes from now on."""
    for tap in tensor.taps if isinstance(tensor, ShardedTensor) else ():
        tap.is_wanted = True
    return _pieces(tensor)


def _assembled(tensor: Any, grads: list[Any]) -> Any:
    """The gradient of `tensor` from those of its pieces."""
    if not isinstance(tensor, ShardedTensor):
        return grads[0]
    total = grads[0]
    for (indices, _), grad in zip(tensor.selections, grads[1:], strict=False):
        if grad is not None:
            indices = torch.arange(len(indices), device=grad.device) if isinstance(indices, range) else indices
            total = torch.zeros_like(tensor.to_local()) if total is None else total
            total = total.index_add(tensor.row_dim, indices, grad)
    for tap, grad in zip(tensor.taps, grads[1 + len(tensor.selections) :], strict=True):
        if grad is not None:
            grad = tensor.executor.plain(grad).movedim(0, tensor.row_dim)
            if tap.columns is not None:
                grad = F.pad(grad, (tap.columns.start, tensor.shape[-1] - tap.columns.stop))
            total = grad if total is None else total + grad
    return None if total is None else _gradient(tensor.rows, tensor.row_dim, total)


def _gradient(rows: Layout, dim: int, grad: Tensor) -> ShardedTensor:
    """A sparse gradient, which only a table has, is read as a dense one. Writes to its listed rows reach it."""
    if not grad.is_sparse:
        return ShardedTensor(stored(grad), rows, dim)
    mirrors: list[mirror.Mirror] = []

    def densified() -> Tensor:
        if not grad.is_coalesced():
            grad.copy_(grad.coalesce())
        listed, values, dense = grad._indices()[0], grad._values(), grad.to_dense()

        def write(values: Tensor, dense: Tensor) -> None:
            values.copy_(dense[listed])

        mirrors.append(mirror.Mirror(values, dense, lambda _: grad.to_dense(), write, rows.group))
        return dense[...]

    out = ShardedTensor.deferred(densified, rows, 0, (rows.length, *grad.shape[1:]), grad.dtype, grad.device)
    out.mirrors = mirrors
    return out


@rule("retain_grad")
def retain_grad(func: Any, input: ShardedTensor) -> None:
    for piece in _wanted_pieces(input):
        piece.retain_grad()


@rule("grad")
def gradient(func: Any, input: ShardedTensor) -> Tensor | None:
    grad = _assembled(input, [piece.grad for piece in _pieces(input)])
    if grad is None:
        return None
    grad.is_gradient = True
    if input.taps or input.selections:  # A write to the gradient must outlast this tensor.
        _set_grad(Tensor.grad.__set__, input, grad)  # type: ignore[union-attr]
    return grad


def _set_grad(func: Any, input: Tensor, value: Any) -> None:
    _set(func, input, value)
    for piece in _pieces(input)[1:]:
        piece.grad = None


@rule("data detach")
def detach(func: Any, input: ShardedTensor) -> Tensor:
    # Also for `.data`: a write that no version counter sees would miss mirrors and cached routes.
    view = input.viewed(input.to_local().detach(), input.row_dim, input.twin())
    view.is_gradient = input.is_gradient
    return view


def local_like(value: Any, tensor: Any) -> Any:
    """`value`, a gradient or new data for `tensor`, as autograd holds it."""
    if isinstance(tensor, ShardedTensor):
        if isinstance(value, ShardedTensor) and value.row_dim != tensor.row_dim:
            value = gather_tier(torch.clone, value)  # On the gather tier itself, an assignment would reach only a copy.
        return share(value, tensor.rows, tensor.row_dim)
    return whole(value) if isinstance(value, ShardedTensor) else value


def local_of(value: Any) -> Any:
    return value.to_local() if isinstance(value, ShardedTensor) else value


def _set(func: Any, input: Tensor, value: Any) -> None:
    before_write(local_of(input))
    func(local_of(input), local_like(value, input))


def may_take_memory(tensor: Tensor, source: Tensor) -> bool:
    """torch asks this for `tensor.data = source`, and looks at no `__torch_function__` but that of `tensor`."""
    if isinstance(source, ShardedTensor) and not isinstance(tensor, ShardedTensor):
        raise RuntimeError(
            f"At {callsite()}, a sharded tensor is assigned to an ordinary tensor's `.data`, which cannot hold "
            "it. Use `tensor.data.copy_(value)`."
        )
    return torch.ops.aten._has_compatible_shallow_copy_type.default.decompose(tensor, source)


def _set_data(func: Any, input: ShardedTensor, value: Tensor) -> None:
    if (value.shape, value.dtype) != (input.shape, input.dtype):
        raise RuntimeError(
            "Assigning to `.data` cannot change the shape or dtype of a sharded tensor. Use a new variable."
        )
    if value is input:
        return
    before_write(input.to_local())
    value = value.detach()
    is_alike = isinstance(value, ShardedTensor) and (value.rows, value.row_dim) == (input.rows, input.row_dim)
    if not is_alike:
        twin = input.twin()
        value = _mirrored_like(value, input, twin.contiguous() if value.is_contiguous() else twin)
    input.rebind(sharded(value))


def _mirrored_like(value: Tensor, like: ShardedTensor, twin: Tensor) -> ShardedTensor:
    """A copy in the layout of `like`. A write to either reaches the other."""
    rows, dim = like.rows, like.row_dim
    if isinstance(value, ShardedTensor) and value.row_dim != dim:
        value = gather_tier(Tensor.detach, value)
    with torch.no_grad():
        local = in_order_of(twin, share(value, rows, dim).to(like.device, copy=True).detach())
    out = ShardedTensor(local, rows, dim, twin.stride())
    # Each step of the optimizer would gather a table for the sake of the values that it started from.
    if rows.nodes.tensor_class is not None or value.device != like.device or value.is_inference():
        return out
    local = out.to_local().detach()
    out.mirrors = getattr(value, "mirrors", out.mirrors)
    if not isinstance(value, ShardedTensor):
        with torch._C.DisableTorchFunctionSubclass():
            copy = value.detach()
        read = partial(gather_rows, rows=rows, dim=dim)
        link = mirror.Mirror(local, copy, read, lambda own, copy: own.copy_(share(copy, rows, dim)), rows.group)
    else:
        theirs = value.rows

        def read_rows(source: Tensor) -> Tensor:
            return share(ShardedTensor(source, theirs, dim), rows, dim)

        def write_rows(source: Tensor, copy: Tensor) -> None:
            source.copy_(share(ShardedTensor(copy, rows, dim), theirs, dim))

        link = mirror.Mirror(value.to_local(), local, read_rows, write_rows, rows.group)
    mirror.add(out.mirrors, link)
    return out


RULES[Tensor.requires_grad.__set__] = _set_requires_grad  # type: ignore[attr-defined]
RULES.update({Tensor.grad.__set__: _set_grad, Tensor.data.__set__: _set_data})  # type: ignore[attr-defined, union-attr]


@rule("register_hook")
def register_hook(func: Any, input: ShardedTensor, hook: Callable[[Tensor], Any]) -> Any:
    if input.selections:
        raise RuntimeError(
            "Some rows of this tensor were computed on their own, for a mask or index, so a hook would not see its "
            "whole gradient. Call `register_hook` before selecting rows of it or of what is computed from it."
        )
    if input.taps:
        raise RuntimeError(
            f"At {callsite()}, a hook is registered on a tensor of edges that was used without being stored, so the "
            "hook would not see its whole gradient. Call `register_hook` right after the line that makes the tensor."
        )
    local = input.to_local()
    _ = local.grad_fn  # On a view whose base was written to, torch would renew it halfway through, and crash.
    return local.register_hook(partial(_hooked, hook, input.rows, input.row_dim))


def _hooked(hook: Callable[[Tensor], Any], rows: Layout, dim: int, grad: Tensor | None) -> Tensor | None:
    if grad is None or (result := hook(_gradient(rows, dim, grad))) is None:
        return None
    result = share(result, rows, dim)
    return rows.executor.plain(result).sparse_mask(grad.coalesce()) if grad.is_sparse else result


@rule("register_post_accumulate_grad_hook")
def register_post_accumulate_hook(func: Any, input: ShardedTensor, hook: Callable[[Tensor], None]) -> Any:
    return input.to_local().register_post_accumulate_grad_hook(lambda _: hook(input))


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return (values,) if isinstance(values, Tensor) else tuple(values)


def _seeds(outputs: tuple[Any, ...], gradients: Any) -> list[Any]:
    seeds = []
    given = [None] * len(outputs) if gradients is None else _as_tuple(gradients)
    for output, gradient in zip(outputs, given, strict=True):
        if gradient is None and isinstance(output, ShardedTensor):
            if output.numel() != 1:
                raise RuntimeError("grad can be implicitly created only for scalar outputs")
            gradient = torch.ones_like(output)
        seeds.append(local_like(gradient, output))
    return seeds


def _grad(func: Any, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> tuple[Any, ...]:
    outputs, inputs = _as_tuple(outputs), _as_tuple(inputs)
    roots, pieces = [*map(local_of, outputs)], [_wanted_pieces(tensor) for tensor in inputs]
    lenient = {"allow_unused": True} if any(len(group) > 1 for group in pieces) else {}
    flat_pieces, seeds = [piece for group in pieces for piece in group], _seeds(outputs, grad_outputs)
    with saving_for_writes() if options.get("create_graph") else nullcontext():  # A fused pass saves its input again.
        flat = iter(func(roots, flat_pieces, seeds, **options | lenient))
    grads = tuple(_assembled(t, [next(flat) for _ in group]) for t, group in zip(inputs, pieces, strict=True))
    if not options.get("allow_unused") and any(grad is None for grad in grads):
        raise RuntimeError("One of the differentiated tensors was not used in the graph. Set `allow_unused=True`.")
    return grads


RULES[torch.autograd.grad] = _grad


_torch_backward = torch.autograd.backward


@wraps(_torch_backward)
def run_backward(tensors: Any, grad_tensors: Any = None, *args: Any, inputs: Any = None, **options: Any) -> None:
    if any(isinstance(leaf, ShardedTensor) for leaf in tree_leaves((tensors, grad_tensors, inputs))):
        outputs = _as_tuple(tensors)
        tensors, grad_tensors = [*map(local_of, outputs)], _seeds(outputs, grad_tensors)
        inputs = (
            inputs if inputs is None else [piece for tensor in tree_leaves(inputs) for piece in _wanted_pieces(tensor)]
        )
    _torch_backward(tensors, grad_tensors, *args, **options | ({} if inputs is None else {"inputs": inputs}))


@rule("Tensor.backward")
def backward(func: Any, input: Tensor, gradient: Any = None, **options: Any) -> None:
    run_backward(input, gradient, **options)
