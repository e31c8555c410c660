"""A tensor of which a product reads all rows, and other steps only some.

Autograd would pad the gradient of those few rows with zeros, and add all of that to the product's. That takes three
launches and four passes over the tensor. Here the few rows are added in place.
"""

from typing import Any

from torch import Tensor

from scalegnn_kernels.autograd import Function


def fork(rows: Tensor, part: int | Tensor) -> tuple[Tensor, Tensor]:
    """All rows, and the first `part` of them or those that it lists.

    Only one product may read the former. Its gradient is then a new tensor that nothing else holds.
    """
    return _Fork.apply(rows, part)


class _Fork(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, part: int | Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.shape = rows.shape
        ctx.part = part
        # Torch would refuse views of the input once that has been written to.
        some = rows.narrow(0, 0, part).detach() if isinstance(part, int) else rows.index_select(0, part)
        return rows.detach(), some

    @staticmethod
    def backward(ctx: Any, of_all: Tensor | None, of_some: Tensor | None) -> tuple[Tensor | None, None]:
        if of_some is None:
            return of_all, None
        if of_all is None:
            of_all = of_some.new_zeros(ctx.shape)
        if isinstance(ctx.part, int):
            of_all.narrow(0, 0, ctx.part).add_(of_some)
        else:
            of_all.index_add_(0, ctx.part, of_some)
        return of_all, None
