"""Shows the watch what TorchScript does. Its interpreter calls no Python, but its operators pass the dispatcher."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_scalegnn.layers.watching.calls import Call, tensors_among
from lightning_scalegnn.layers.watching.findings import Findings
from lightning_scalegnn.tensor import scripted


@dataclass
class _Run:
    """A call of a script. One on sharded tensors leads to an inner call on whole ones, which gives the `results`."""

    tensors: list[Tensor]
    results: list[Tensor] | None = None


class Scripts:
    """Follows scripted and traced functions and modules.

    Args:
        note: Gets each call that they make.
        pause: Hides calls from the watch, and says whether they were hidden already.
    """

    def __init__(
        self, findings: Findings, note: Callable[[Call], None], pause: Callable[[], AbstractContextManager[bool]]
    ) -> None:
        self._findings = findings
        self._note = note
        self._pause = pause
        self._run: _Run | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as undo:
            for script_class in (torch.ScriptFunction, torch.ScriptMethod):
                undo.callback(setattr, script_class, "__call__", script_class.__call__)
                script_class.__call__ = self._watching(script_class.__call__)  # type: ignore[method-assign]
            yield

    def _watching(self, native: Callable[..., Any]) -> Callable[..., Any]:
        def watched(script: Any, /, *args: object, **kwargs: object) -> Any:
            if (in_python := scripted.translated(script, args, kwargs)) is not None:
                return in_python()  # The watch sees each of its calls.
            with self._pause() as is_hidden:
                if is_hidden:
                    return self._follow(native, script, args, kwargs)
                run = self._run = _Run(tensors_among([args, kwargs]))
                try:
                    out = self._follow(native, script, args, kwargs)
                finally:
                    self._run = None
                results = tensors_among([out])
                if run.results is not None and len(run.results) == len(results):
                    self._findings.copy(run.results, results)
                else:
                    self._note(Call.of(script, args, kwargs, out))
                return out

        return watched

    def _follow(self, native: Callable[..., Any], script: Any, args: Sequence[object], kwargs: Any) -> Any:
        run, tensors = self._run, tensors_among([args, kwargs])
        are_whole = all(type(tensor) in (Tensor, nn.Parameter) for tensor in tensors)
        if run is None or not are_whole or len(tensors) != len(run.tensors):
            return native(script, *args, **kwargs)
        self._run = None
        self._findings.copy(run.tensors, tensors)
        operators = _Operators(self._note)
        try:
            with torch.jit.optimized_execution(False), operators:  # A fused group would hide its operators.
                out = native(script, *args, **kwargs)
        except RuntimeError as error:  # TorchScript drops the text of an error that has passed through Python.
            if operators.error is None or operators.error is error:
                raise
            raise RuntimeError(f"{str(error).rstrip()} {operators.error}") from None
        run.results = tensors_among([out])
        return out


class _Operators(TorchDispatchMode):
    def __init__(self, note: Callable[[Call], None]) -> None:
        super().__init__()
        self.error: Exception | None = None
        self._note = note

    def __torch_dispatch__(self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            out = func(*args, **kwargs)
        except Exception as error:
            self.error = error
            raise
        self._note(Call.of(func, args, kwargs, out))
        return out
