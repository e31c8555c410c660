"""Gives the simulated device CUDA's autocast, from the lists in torch's own header.

They differ from the CPU's, which leave `sum`, `norm`, `softmax` and `exp` in half precision.
"""

import re
from functools import partial
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_HEADER = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text() + "\n\n"
_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)


def _listed(policy):
    """The operators on one of the lists."""
    entries = re.search(rf"#define AT_FORALL_{policy}\(_\)(.*?)\n\n", _HEADER, re.S)[1]
    names = re.findall(r"_\((\w+)(?:, (\w+))?\)", entries)
    return [getattr(getattr(aten, name), overload or "default") for name, overload in names]


def _is_eligible(value):
    if not isinstance(value, torch.Tensor) or value.device.type != "sim":
        return False
    return value.is_floating_point() and value.dtype != torch.float64


def _in_dtype(dtype, op, args, kwargs):
    args, kwargs = tree_map_only(_is_eligible, lambda tensor: tensor.to(dtype), (args, kwargs))
    return op(*args, **kwargs)


def _in_half(op, args, kwargs):
    return _in_dtype(torch.get_autocast_dtype("sim"), op, args, kwargs)


def _in_float32(op, args, kwargs):
    return _in_dtype(torch.float32, op, args, kwargs)


def _in_the_widest(op, args, kwargs):
    if any(_is_eligible(value) and value.dtype == torch.float32 for value in tree_leaves((args, kwargs))):
        return _in_float32(op, args, kwargs)
    return _in_half(op, args, kwargs)


def _float32_unless_told(op, args, kwargs):
    names = [argument.name for argument in op._schema.arguments]
    options = dict(zip(names[1:], args[1:], strict=False)) | kwargs
    if _is_eligible(args[0]) and options.get("dtype") is None:
        options["dtype"] = torch.float32
    return op(args[0], **options)


def _norm_in_float32(op, args, kwargs):
    """These overloads have no `dtype`, so CUDA calls the ones that have."""
    dtype = torch.float32 if _is_eligible(args[0]) else args[0].dtype
    if op is aten.norm.Scalar:
        return aten.norm.ScalarOpt_dtype(args[0], args[1] if args[1:] else 2, dtype=dtype)
    return aten.norm.ScalarOpt_dim_dtype(*args[:3], bool(args[3:] and args[3]), dtype=dtype)


def _refuse(op, args, kwargs):
    raise RuntimeError(f"{op} is unsafe to autocast.")


def _call(policy, op, /, *args, **kwargs):
    with torch._C._ExcludeDispatchKeyGuard(_KEY):
        return policy(op, args, kwargs)


_POLICIES = {
    _in_half: _listed("LOWER_PRECISION_FP"),
    _in_float32: _listed("FP32"),
    _float32_unless_told: _listed("FP32_SET_OPT_DTYPE"),
    _in_the_widest: _listed("PROMOTE"),
    _norm_in_float32: [aten.norm.Scalar, aten.norm.ScalarOpt_dim],
    _refuse: [aten.binary_cross_entropy.default],
}
_others = torch.library.Library("_", "IMPL")
_others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
_library = torch.library.Library("aten", "IMPL")
for _policy, _ops in _POLICIES.items():
    for _op in _ops:
        _library.impl(_op, partial(_call, _policy, _op), "AutocastPrivateUse1")
