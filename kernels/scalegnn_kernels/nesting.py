"""Autograd inside a backward."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def nested_autograd() -> Iterator[None]:
    """Records gradients, and computes them in this thread.

    Leaving inference mode would switch autograd's threads on. While waiting for one, this thread would go on with the
    outer backward, and so start its collectives in another order than other ranks.
    """
    with torch.inference_mode(False), torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        yield
