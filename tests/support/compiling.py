"""A back end for `torch.compile` that counts what it compiles and runs."""

from contextlib import contextmanager

import torch
from torch import nn
from torch._dynamo.backends.registry import lookup_backend

from lightning_scalegnn.session.compiled import CompiledParts


class Counter:
    """Attributes:
    graphs: How many it has compiled.
    rows: For each run of one, the length of its first tensor.
    """

    def __init__(self, backend="eager"):
        self.graphs = 0
        self.rows = []
        self._backend = backend

    def __deepcopy__(self, memo):
        return self  # Fabric copies the arguments of `torch.compile`.

    def __call__(self, graph, examples):
        self.graphs += 1
        compiled = lookup_backend(self._backend)(graph, examples)

        def run(*inputs):
            self.rows.append(next(len(value) for value in inputs if isinstance(value, torch.Tensor)))
            return compiled(*inputs)

        return run


@contextmanager
def in_a_step():
    """As in a run's step. It gives each cause that is reported, with `None` for a part that runs compiled."""
    causes = []
    parts = CompiledParts(nn.Module(), lambda name, cause: causes.append(cause))
    with parts.installed(), parts.step():
        yield causes
