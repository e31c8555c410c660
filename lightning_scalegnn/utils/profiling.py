"""Reports where a step's time goes to a profiler, if there is one."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import ParamSpec, Protocol

import torch
from torch import Tensor

P = ParamSpec("P")

_NOTHING = nullcontext()


class Profiler(Protocol):
    """What this module uses of Lightning's profilers."""

    def start(self, action_name: str) -> None: ...

    def stop(self, action_name: str) -> None: ...

    def summary(self) -> str: ...


@dataclass
class Phases:
    profiler: Profiler | None = None
    _depths: Counter[str] = field(default_factory=Counter)

    def __call__(self, name: str) -> AbstractContextManager[object]:
        # A profiler keeps one clock for each name, and this package's threads run beside the step.
        if self.profiler is None or threading.current_thread().name.startswith("scalegnn"):
            return _NOTHING
        return self._timing(self.profiler, name)

    def timed(self, name: str, kernel: Callable[P, Tensor], *args: P.args, **kwargs: P.kwargs) -> Tensor:
        """Call `kernel`. Its backward counts under the same name."""
        if (profiler := self.profiler) is None:
            return kernel(*args, **kwargs)
        with self(name):
            out = kernel(*args, **kwargs)
        if out.grad_fn is not None:
            out.grad_fn.register_prehook(lambda *_: self._start(profiler, name))
            out.grad_fn.register_hook(lambda *_: self._stop(profiler, name))
        return out

    @contextmanager
    def _timing(self, profiler: Profiler, name: str) -> Iterator[None]:
        self._start(profiler, name)
        try:
            yield
        finally:
            self._stop(profiler, name)

    def _start(self, profiler: Profiler, name: str) -> None:
        """A phase may be entered again from within. Only the outermost entry runs the clock."""
        self._depths[name] += 1
        if self._depths[name] == 1:
            profiler.start(f"[ScaleGNN]{name}")

    def _stop(self, profiler: Profiler, name: str) -> None:
        self._depths[name] -= 1
        if self._depths[name] == 0:
            profiler.stop(f"[ScaleGNN]{name}")


def unrecorded() -> AbstractContextManager[None]:
    """Hides a message from torch's profiler. It may be waited for after that has stopped, and freed its record."""
    return _without_records() if torch.autograd._profiler_enabled() else _NOTHING


@contextmanager
def _without_records() -> Iterator[None]:
    torch.autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch.autograd._enable_record_function(True)


def add_traffic_to_summary(profiler: Profiler, sent: Counter[str], rank: int) -> None:
    """Lightning's profilers hold only times, and print their summary after the run has ended."""
    rows = [f"  [ScaleGNN]axis {name:<12}{count:>18,}" for name, count in sorted(sent.items())]

    def summary() -> str:
        del profiler.summary
        return profiler.summary() + "\n".join([f"\nBytes sent by rank {rank}", *rows, ""])

    profiler.summary = summary  # type: ignore[method-assign]
