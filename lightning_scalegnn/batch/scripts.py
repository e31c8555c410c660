"""Lists the torch calls that a scripted or traced function makes. Only the dispatcher sees those."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_scalegnn.tensor import TorchFunction, scripted

SCRIPTS = torch.ScriptFunction, torch.ScriptMethod


class ScriptCall(NamedTuple):
    """One operator's call, as Python code would have made it."""

    func: TorchFunction
    args: Sequence[Any]
    result: Any


class ScriptRecorder(TorchDispatchMode):
    """It changes no result. What runs around the script, such as the gather of its arguments, is left out."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[Any, Sequence[Any], Any]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if scripted.is_running():
            self._calls.append((func.overloadpacket, args, result))
        return result

    def calls(self) -> Iterator[ScriptCall]:
        for operator, args, result in self._calls:
            yield ScriptCall(*_in_python(operator, args), result)


@contextmanager
def shown_to_modes() -> Iterator[None]:
    """torch shows the call of a script to no `TorchFunctionMode`."""
    with ExitStack() as undo:
        for script_class in SCRIPTS:
            undo.callback(setattr, script_class, "__call__", vars(script_class)["__call__"])
            script_class.__call__ = _shown(script_class.__call__)  # type: ignore[method-assign]
        yield


def _shown(own_call: Callable[..., Any]) -> Callable[..., Any]:
    def call(script: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        if (in_python := scripted.translated(script, args, kwargs)) is not None:
            return in_python()  # The modes see each of its calls.
        if torch._C._is_torch_function_mode_enabled():
            return handle_torch_function(script, (), *args, **kwargs)
        return scripted.call(own_call, script, *args, **kwargs)

    return call


def _in_python(operator: Any, args: Sequence[Any]) -> tuple[TorchFunction, Sequence[Any]]:
    match operator.__name__:
        case "index":
            return Tensor.__getitem__, (args[0], _key(args[1]))
        case "index_put" | "index_put_" | "_index_put_impl_":
            return Tensor.index_put, (args[0], _key(args[1]), args[2])
        case "embedding":
            return F.embedding, (args[1], args[0])
        case "addmm":
            return F.linear, (args[1], args[2])
        case "nll_loss_forward":
            return F.nll_loss, args[:2]
        case "_to_copy":
            return Tensor.to, args
        case "cat" | "stack":
            return getattr(torch, operator.__name__), args
    return getattr(Tensor, operator.__name__, operator), args


def _key(indices: Sequence[Tensor | None]) -> tuple[object, ...]:
    return tuple(slice(None) if index is None else index for index in indices)
