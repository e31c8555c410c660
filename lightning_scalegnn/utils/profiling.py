"""Reports where a step's time goes to a profiler, if there is one."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor

_NOTHING = nullcontext()


@dataclass
class Phases:
    profiler: Any = None  # with Lightning's `start`, `stop` and `profile`

    def __call__(self, name: str) -> AbstractContextManager[Any]:
        # A profiler keeps one clock for each name, and this package's threads run beside the step.
        if self.profiler is None or threading.current_thread().name.startswith("scalegnn"):
            return _NOTHING
        return self.profiler.profile(f"[ScaleGNN]{name}")

    def timed(self, name: str, kernel: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Call `kernel`. Its backward counts under the same name."""
        if (profiler := self.profiler) is None:
            return kernel(*args, **kwargs)
        with self(name):
            out = kernel(*args, **kwargs)
        if out.grad_fn is not None:
            out.grad_fn.register_prehook(lambda *_: profiler.start(f"[ScaleGNN]{name}"))
            out.grad_fn.register_hook(lambda *_: profiler.stop(f"[ScaleGNN]{name}"))
        return out


PHASES = Phases()
