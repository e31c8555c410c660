"""Linear attention over all nodes, as in PyG's `SGFormer` and `Polynormer`, is sums over rows, which have rules.

What would gather is that these models first sort the nodes by graph, and pad the graphs to one size. A batch of one
graph needs neither.
"""

import inspect
from collections.abc import Callable

from torch import Tensor, nn

from lightning_scalegnn.tensor import ShardedTensor
from lightning_scalegnn.utils.brackets import no_model


class _OneGraph:
    """Stands in for `batch`. PyG reads the sorted vector `None` as one graph."""

    def __init__(self, x: ShardedTensor) -> None:
        self._x = x

    @no_model
    def sort(self, **_: object) -> tuple[None, Tensor]:
        return None, self._x.like(self._x.rows.positions().clone())


def forward(model: nn.Module, plain: Callable[..., object], *args: object, **kwargs: object) -> object:
    """In place of the `forward` of `SGFormer`'s attention module, and of `Polynormer`."""
    function = getattr(plain, "__func__", plain)
    if not getattr(function, "__module__", "").startswith("torch_geometric."):  # A subclass may use `batch` itself.
        return plain(*args, **kwargs)
    arguments = inspect.signature(plain).bind(*args, **kwargs).arguments
    x, batch = arguments["x"], arguments["batch"]
    is_of_rows = isinstance(x, ShardedTensor) and x.row_dim == 0 and getattr(batch, "shape", None) == x.shape[:1]
    if is_of_rows and not batch.any():
        arguments["batch"] = _OneGraph(x)
    return plain(**arguments)
