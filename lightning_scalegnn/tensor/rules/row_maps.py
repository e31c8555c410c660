"""Records other row-wise calls on recorded work, where rows are trimmed or edges are computed in chunks."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_scalegnn.lazy import Node, ops
from lightning_scalegnn.lazy.kernels import Place, TorchCall, apply_call
from lightning_scalegnn.tensor.recording import can_overwrite, overwrite, snapshot, source_of
from lightning_scalegnn.tensor.redistribute import shard
from lightning_scalegnn.tensor.rules import arithmetic, linear, pointwise
from lightning_scalegnn.tensor.rules.registry import argument, recorder, with_in_place
from lightning_scalegnn.tensor.sharded import NoRule, ShardedTensor, TorchFunction, writes_in_place

# From a call's first sharded operand and its arguments to the result's row dim, or `None` if it is not row-wise.
RowDim = Callable[[ShardedTensor, tuple[Any, ...], dict[str, Any]], int | None]

_PLAIN = (bool, int, float, str, type(None), torch.dtype)
_LISTS = (tuple, list)
_LARGEST_OPERAND = 1 << 22  # An ordinary one is copied.


def _row_map(row_dim: RowDim, func: TorchFunction, /, *args: Any, **kwargs: Any) -> Tensor | None:
    lead = _lead_among(args[0] if args and isinstance(args[0], _LISTS) else args)
    if lead is None:
        return None
    in_place = writes_in_place(func, kwargs)
    if in_place and not (lead is args[0] and lead.is_near_edges and can_overwrite(lead)):
        return None
    takes_weights = row_dim in _WITH_WEIGHTS
    if lead.is_near_edges and not takes_weights:
        args = tuple(_with_rows_of(lead, value) for value in args)
        kwargs = {name: _with_rows_of(lead, value) for name, value in kwargs.items()}
    inputs = _Inputs([*args, *kwargs.values()])
    if not all(_suits(value, lead, takes_weights) for value in inputs.sharded + inputs.others):
        return None
    if (dim := row_dim(lead, args, kwargs)) is None:
        return None
    call = _call_of(func, args, kwargs, inputs, lead)._replace(in_place=in_place)
    if row_dim is _each and not any(isinstance(value, Tensor) for value in inputs.others):
        call = call._replace(is_elementwise=True)
    if row_dim is not _matmul:
        call = call._replace(arithmetic=arithmetic.of_call(func, args, kwargs))
    elif dim == 0:
        call = call._replace(arithmetic=arithmetic.of_contraction(linear.labelled_matmul(*args)))
    node = _node_of(call, inputs, lead, dim, is_joined=row_dim is _joined)
    if node is None:
        return None
    return overwrite(lead, node) if in_place else ShardedTensor.recorded(node, lead.rows, lead.device)


@recorder("einsum tensordot")
def _contraction(func: TorchFunction, /, *args: Any, **kwargs: Any) -> Tensor | None:
    """Of edges, where each operand has them in its first dim or is an ordinary one without them."""
    lead = _lead_among(args)
    if lead is None or not lead.rows.has_gathers:
        return None
    try:
        product = (linear.labelled_einsum if func is torch.einsum else linear.labelled_tensordot)(*args, **kwargs)
    except (NoRule, TypeError, IndexError):
        return None  # The call's own rule will raise.
    pairs = zip(product.operands, product.labels, strict=True)
    if not product.output or not all(_is_by_rows(*pair, lead, product.output[0]) for pair in pairs):
        return None
    inputs = _Inputs([*args, *kwargs.values()])
    if len(inputs.sharded) + sum(isinstance(value, Tensor) for value in inputs.others) != len(product.operands):
        return None
    call = _call_of(func, args, kwargs, inputs, lead)._replace(arithmetic=arithmetic.of_contraction(product))
    node = _node_of(call, inputs, lead, 0) if len(product.operands) > 1 else None  # One alone may give a view.
    return None if node is None else ShardedTensor.recorded(node, lead.rows, lead.device)


def _is_by_rows(operand: Tensor, labels: linear.Labels, lead: ShardedTensor, label: Hashable) -> bool:
    """Whether a product's operand suits it, if `label` is that of the rows."""
    if len(labels) != operand.ndim:
        return False
    if not isinstance(operand, ShardedTensor):
        return label not in labels and _suits(operand, lead, takes_weights=True)
    has_rows = operand.rows is lead.rows and operand.row_dim == 0 and labels[0] == label and label not in labels[1:]
    return has_rows and not (operand.is_permuted or operand.is_gradient) and operand.device == lead.device


@recorder("to float double half bfloat16")
def _unchanged(func: TorchFunction, input: Any = None, *args: Any, **kwargs: Any) -> Tensor | None:
    """A cast to the dtype and device that a tensor has needs none of its values."""
    if not isinstance(input, ShardedTensor) or not input.is_near_edges:
        return None
    if not all(isinstance(value, torch.dtype | torch.device) for value in (*args, *kwargs.values())):
        return None
    empty = _no_rows(input)
    return input if func(empty, *args, **kwargs) is empty else None


def _call_of(
    func: TorchFunction, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: "_Inputs", lead: ShardedTensor
) -> TorchCall:
    device_type = lead.device.type
    autocast = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
    named = tuple(zip(kwargs, inputs.places[len(args) :], strict=True))
    return TorchCall(func, inputs.places[: len(args)], named, False, autocast)


def _node_of(call: TorchCall, inputs: "_Inputs", lead: ShardedTensor, dim: int, is_joined: bool = False) -> Node | None:
    if (example := _on_no_rows(call, inputs)) is None:
        return None
    if is_joined and _has_their_columns(example, dim, inputs.sharded):
        call = call._replace(joins_columns=True)
    weights = [value for value in inputs.others if isinstance(value, Tensor)]
    if any((weight.dtype, weight.device) != (example.dtype, example.device) for weight in weights):
        call = call._replace(arithmetic=None)
    sources = tuple(map(source_of, inputs.sharded))
    operands = tuple(_as_operand(value, lead) for value in inputs.others)
    row_shape = example.shape[:dim] + example.shape[dim + 1 :]
    return Node(ops.TORCH, call, sources, operands, example.dtype, row_shape, dim)


def _as_operand(value: object, lead: ShardedTensor) -> object:
    return (
        snapshot(value, lead, value.dtype)
        if isinstance(value, Tensor)
        else tuple(value)
        if isinstance(value, list)
        else value
    )


def _lead_among(values: Any) -> ShardedTensor | None:
    """The first tensor for whose sake the call is recorded. Trimmed rows are on one rank, so it may decide alone."""
    for value in values:
        if not isinstance(value, ShardedTensor) or value.node is None or not value.dtype.is_floating_point:
            continue
        if value.is_near_edges or (value.rows.is_trimmed and value.node.value is None):
            return value
    return None


class _Inputs:
    """A call's arguments as a node's inputs: the sharded tensors, then all others. Lists are opened."""

    def __init__(self, arguments: list[Any]) -> None:
        flat = [item for value in arguments for item in (value if isinstance(value, _LISTS) else [value])]
        self._num_sharded = sum(isinstance(item, ShardedTensor) for item in flat)
        self.sharded: list[ShardedTensor] = []
        self.others: list[Any] = []
        places: list[Place] = []
        for value in arguments:
            places.append(tuple(map(self._add, value)) if isinstance(value, _LISTS) else self._add(value))
        self.places = tuple(places)

    def _add(self, value: object) -> int:
        if isinstance(value, ShardedTensor):
            self.sharded.append(value)
            return len(self.sharded) - 1
        self.others.append(value)
        return self._num_sharded + len(self.others) - 1


def _on_no_rows(call: TorchCall, inputs: _Inputs) -> Tensor | None:
    """The call's result for no rows, which has its dtype and shape; `None` if it fails, or returns an input."""
    empty = [_no_rows(tensor) for tensor in inputs.sharded]
    try:
        with torch.no_grad():
            example = apply_call(call, (*empty, *inputs.others))
    except (RuntimeError, TypeError, ValueError, IndexError):
        return None  # The call's own rule will raise.
    if not isinstance(example, Tensor) or any(example is tensor for tensor in empty):
        return None
    return example


def _has_their_columns(example: Tensor, row_dim: int, parts: list[ShardedTensor]) -> bool:
    is_as_wide = row_dim < example.ndim - 1 and example.size(-1) == sum(part.size(-1) for part in parts)
    return is_as_wide and all(part.dtype == example.dtype for part in parts)


def _with_rows_of(lead: ShardedTensor, value: Any) -> Any:
    """`value`, laid out as `lead` if it has the same rows."""
    if isinstance(value, _LISTS):
        return tuple(_with_rows_of(lead, item) for item in value)
    return shard(value, lead.rows, lead.row_dim) if _has_rows_of(lead, value) else value


def _has_rows_of(lead: ShardedTensor, value: object) -> bool:
    """Such as PyG's `degree`, which is an ordinary tensor."""
    if not isinstance(value, Tensor) or type(value) not in (Tensor, torch.nn.Parameter, ShardedTensor):
        return False
    dim, is_alike = lead.row_dim, (value.ndim, value.layout, value.device) == (lead.ndim, lead.layout, lead.device)
    return is_alike and getattr(value, "row_dim", dim) == dim and 1 < value.size(dim) == lead.rows.length


def _suits(value: object, lead: ShardedTensor, takes_weights: bool) -> bool:
    """Whether it has the rows of `lead`, or is the same for all of them."""
    if isinstance(value, ShardedTensor):
        is_alike = value.rows is lead.rows and (value.ndim, value.row_dim) == (lead.ndim, lead.row_dim)
        return is_alike and not (value.is_permuted or value.is_gradient) and value.device == lead.device
    if type(value) in (Tensor, torch.nn.Parameter):
        assert isinstance(value, Tensor)
        dim = value.ndim - lead.ndim + lead.row_dim
        is_broadcast = takes_weights or (value.ndim <= lead.ndim and (dim < 0 or value.size(dim) == 1))
        return is_broadcast and value.layout == torch.strided and value.numel() <= _LARGEST_OPERAND
    return isinstance(value, _PLAIN)


def _no_rows(tensor: ShardedTensor) -> Tensor:
    shape = [0 if dim == tensor.row_dim else size for dim, size in enumerate(tensor.shape)]
    return torch.empty(shape, dtype=tensor.dtype, device=tensor.device)


def _each(lead: ShardedTensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    return lead.row_dim


def _of_two(lead: ShardedTensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    return lead.row_dim if len(args) == 2 and isinstance(args[1], Tensor) else None


def _cast(lead: ShardedTensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    return lead.row_dim if all(isinstance(value, torch.dtype) for value in (*args[1:], *kwargs.values())) else None


def _prelu(lead: ShardedTensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    return 0 if (lead.ndim, lead.row_dim) == (2, 0) and lead is args[0] else None


def _matmul(lead: ShardedTensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    if len(args) != 2 or not isinstance(args[0], ShardedTensor) or not isinstance(args[1], Tensor):
        return None
    within = lead.ndim - lead.row_dim - 1  # the dims after the rows'
    is_row_wise = within > 1 if isinstance(args[1], ShardedTensor) else within > 0 and args[1].ndim <= 2
    return lead.row_dim if is_row_wise else None


def _norm(lead: ShardedTensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    shape, others = argument(args, kwargs, 1, "normalized_shape"), (*args[1:], *kwargs.values())
    is_within_rows = isinstance(shape, tuple | list) and len(shape) < lead.ndim - lead.row_dim
    return lead.row_dim if is_within_rows and not any(isinstance(other, ShardedTensor) for other in others) else None


def _of_three(lead: ShardedTensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    return lead.row_dim if len(args) == 3 else None


def _along(position: int, default: int | None, change: int) -> RowDim:
    """For a call along another dim than the rows'. `change` is the dims that it adds, or unless `keepdim` drops."""

    def row_dim(lead: ShardedTensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
        dim, ndim = argument(args, kwargs, position, "dim", default), lead.ndim + max(change, 0)
        if type(dim) is not int or not -ndim <= dim < ndim:
            return None
        if isinstance(args[0], tuple | list) and not all(isinstance(tensor, ShardedTensor) for tensor in args[0]):
            return None
        if change > 0:
            return lead.row_dim + (dim % ndim <= lead.row_dim)
        is_dropped = change < 0 and not argument(args, kwargs, position + 1, "keepdim", False)
        return None if dim % ndim == lead.row_dim else lead.row_dim - (is_dropped and dim % ndim < lead.row_dim)

    return row_dim


_joined, _WITH_WEIGHTS = _along(1, 0, 0), (_matmul, _norm)
_OPERATORS = " ".join(
    f"__{form}{name}__" for name in ("add", "sub", "mul", "truediv", "pow") for form in ("", "r", "i")
)
_ROW_DIMS = {
    f"{with_in_place(pointwise.ARITHMETIC + pointwise.ACTIVATIONS)} {_OPERATORS} __neg__ clone": _each,
    "__ge__ __gt__ __le__ __lt__ ge gt le lt masked_fill": _each,
    "max min": _of_two,
    "where": _of_three,
    "__matmul__ bmm matmul mm": _matmul,
    "F.layer_norm F.rms_norm": _norm,
    "log_softmax softmax": _along(1, None, 0),
    "torch.norm Tensor.norm linalg.norm linalg.vector_norm": _along(2, None, -1),
    "to float double half bfloat16": _cast,
    "prelu": _prelu,
    "cat concat concatenate": _joined,
    "stack": _along(1, 0, 1),
    "sum mean amax amin": _along(1, None, -1),
    "F.normalize": _along(2, 1, 0),
}
for _names, _row_dim in _ROW_DIMS.items():
    recorder(_names)(partial(_row_map, _row_dim))
