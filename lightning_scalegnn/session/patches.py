"""The patches to torch and torchmetrics that last for the whole process, where those offer no hook.

None is ever undone, since sharded tensors and metrics outlive a run. All behave as before on ordinary tensors and
under other strategies.
"""

import sys
from collections.abc import Callable
from functools import cache, partial
from types import BuiltinMethodType
from typing import Any

import torch
import torch.nn.functional as F
import torchmetrics.metric
from torch import Tensor, nn
from torch._functorch import eager_transforms, vmap
from torch.autograd.function import FunctionMeta, _SingleLevelFunction
from torch.overrides import handle_torch_function, has_torch_function_variadic

from lightning_scalegnn.session import metrics
from lightning_scalegnn.session.embeddings import note_dropped_values
from lightning_scalegnn.tensor import functions, scripted
from lightning_scalegnn.tensor.interception import is_inside_patch
from lightning_scalegnn.tensor.rules import autograd
from lightning_scalegnn.tensor.sharded import wrap_for_transform
from lightning_scalegnn.utils import metric_functions
from lightning_scalegnn.utils.brackets import metric_result
from lightning_scalegnn.utils.patching import is_redirected, redirect
from lightning_scalegnn.utils.private_names import unsupported

# Until 2.13, `Function.apply` is Python code that calls its base class. From 2.14 it is torch's C function itself.
_IS_APPLY_NATIVE = isinstance(torch.autograd.Function.apply, BuiltinMethodType)
_OPERATORS = torch.library.Library("aten", "IMPL")


class _Probe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, tensor: Tensor) -> Tensor:
        if not is_inside_patch():
            unsupported("torch", "`autograd.Function.apply` passes its patch by, so gradients would be lost")
        if torch._C._is_fwd_grad_enabled():
            unsupported("torch", "the inside of an `autograd.Function` cannot be told, so gradients could be lost")
        return tensor.clone()


@cache
def patch_autograd() -> None:
    """From the first run on. These skip `__torch_function__`, and would drop a shard's gradient, or crash."""
    owner = torch.autograd.Function if _IS_APPLY_NATIVE else _SingleLevelFunction
    owner.apply = classmethod(functions.apply)  # type: ignore[attr-defined]
    torch.autograd.backward = autograd.run_backward
    for name in ("ScriptFunction", "ScriptMethod"):
        script_class = getattr(torch._C, name)
        script_class.__call__ = _script_call(script_class.__call__)
    # Only calls with a tensor subclass have this key.
    _OPERATORS.impl("_has_compatible_shallow_copy_type", autograd.may_take_memory, "PythonTLSSnapshot")
    _Probe.apply(torch.zeros(0, device="cpu"))
    _wrap(torch.autograd.graph, "_get_grad_fn_or_grad_acc", autograd.node_for_engine)
    _wrap(vmap, "_add_batch_dim", wrap_for_transform)
    _wrap(eager_transforms, "_wrap_for_grad", wrap_for_transform)
    _wrap(eager_transforms, "_wrap_functional_tensor", wrap_for_transform)


def _wrap(module: object, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the module's own function, and then the arguments."""
    setattr(module, name, partial(wrapper, getattr(module, name)))


def _script_call(native: Callable[..., Any]) -> Callable[..., Any]:
    def call(script: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        return scripted.call(native, script, *args, **kwargs)

    return call


def patch_stored_applies(module: nn.Module) -> None:
    """A native `apply` that was stored, as in `reverse = Reverse.apply`, escapes the patch. Replace it where it is.

    This finds those in globals and on the module's layers. `tensor/interception.py` refuses any other.
    """
    if not _IS_APPLY_NATIVE:
        return
    layers = list(module.modules())
    for owner in (*list(sys.modules.values()), *layers, *{base for layer in layers for base in type(layer).__mro__}):
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            value = value.__func__ if type(value) is staticmethod else value
            if type(value) is BuiltinMethodType and type(value.__self__) is FunctionMeta and value.__name__ == "apply":
                setattr(owner, name, value.__self__.apply)  # type: ignore[attr-defined]


def patch_torchmetrics() -> None:
    """From the first run on. Its own gather would count each row once for every rank of a replica."""
    if "gather_all_tensors" not in torchmetrics.metric.Metric.sync.__code__.co_names:
        unsupported("torchmetrics", "`Metric.sync` passes its patch by, so rows would be counted several times")
    torchmetrics.metric.gather_all_tensors = metrics.gather_by_stage  # type: ignore[assignment]


def patch_metric_results() -> None:
    """At each run, for good. A metric that ranks all scores gathers them under any strategy, so that is no fault."""
    for function in metric_functions.result_functions():
        if not is_redirected(function, metric_result):
            redirect(function, metric_result)


def patch_l1_loss() -> None:
    """From the import on. torch leaves `weight` out of what it hands to a tensor subclass, or to a mode."""
    redirect(F.l1_loss, _passing_weight_on)


def _passing_weight_on(torchs: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def l1_loss(
        input: Tensor,
        target: Tensor,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
    ) -> Tensor:
        options: Any = {"size_average": size_average, "reduce": reduce, "reduction": reduction, "weight": weight}
        if weight is not None and has_torch_function_variadic(input, target):
            return handle_torch_function(F.l1_loss, (input, target, weight), input, target, **options)
        return torchs(input, target, **options)

    return l1_loss


def patch_embedding_loading() -> None:
    """From the import on. A table on `meta` takes no values, and a run would then initialise it as if it were new."""

    def load(layer: Any, state: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        kind: Any = nn.Embedding if isinstance(layer, nn.Embedding) else nn.EmbeddingBag
        super(kind, layer)._load_from_state_dict(state, prefix, *args, **kwargs)
        note_dropped_values(layer, state.get(f"{prefix}weight"))

    for kind in (nn.Embedding, nn.EmbeddingBag):
        kind._load_from_state_dict = load  # type: ignore[method-assign, assignment]
