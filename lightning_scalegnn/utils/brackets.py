"""Says what kind of work a thread is doing, so that nothing has to read that off the call stack."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Bracket(threading.local):
    """One kind of work. As a decorator, it marks a function that does nothing else.

    Attributes:
        is_open: Whether this thread is inside such a function.
    """

    def __init__(self) -> None:
        self.is_open = False  # Each thread runs this. A class attribute would make torch.compile fail its own guards.

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def bracketed(*args: P.args, **kwargs: P.kwargs) -> T:
            was_open = self.is_open
            self.is_open = True
            try:
                return function(*args, **kwargs)
            finally:
                self.is_open = was_open

        return bracketed


# A metric, or this package's work on a rank's own rows. The watch for sums does not take it for the model's, so it
# must never call the user's code. What runs inside a rule or a fused layer is hidden from the watch, and needs no mark.
no_model = Bracket()
# torchmetrics working out a result, for which it may need all scores in one place.
metric_result = Bracket()
