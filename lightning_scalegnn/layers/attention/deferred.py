"""Attention on one rank that waits, so that it can be done for the first targets only."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from lightning_scalegnn.ops.block import Block
from lightning_scalegnn.ops.executor import Executor
from lightning_scalegnn.tensor.calls import Call
from lightning_scalegnn.tensor.deferred import Expr, rows_of, select
from scalegnn_kernels.attention import Operands, Settings


class Attention(Expr):
    """A layer's rows, before its bias and its root.

    Args:
        tables: The queries, the keys and perhaps the values, each with all heads side by side.
        operands: The others, which nothing else holds.
        finish: From the sums of each head to the layer's rows.
    """

    def __init__(
        self,
        executor: Executor,
        tables: list[Expr | Tensor],
        heads: int,
        block: Block,
        operands: tuple[Tensor | None, ...],
        settings: Settings,
        finish: Callable[[Tensor], Tensor],
    ) -> None:
        super().__init__(executor, *tables)
        self._heads, self._block, self._operands, self._settings, self._finish = (
            heads,
            block,
            operands,
            settings,
            finish,
        )

    def compute(self, indices: Tensor | None) -> Tensor:
        return select(self._attend(self._block, *(rows_of(table, None) for table in self.inputs)), indices)

    def call_for(self, count: int) -> tuple[Call, list[int]]:
        block = self._block.first_rows(count)
        rows, columns = block.matrix.shape
        return Call(partial(self._attend, block), self.inputs), [rows, *[columns] * (len(self.inputs) - 1)]

    def _attend(self, block: Block, *tables: Tensor) -> Tensor:
        query, key, *value = (table.unflatten(1, (self._heads, -1)) for table in tables)
        (att, edge, projection), settings, nnz = self._operands, self._settings, block.matrix.nnz
        operands = Operands(query, key, next(iter(value), None), att, None if edge is None else edge[:nnz], projection)
        settings = settings if settings.keys is None else settings._replace(keys=settings.keys[:nnz])
        return self._finish(self.executor.attend(block, operands, settings, 1)[0]).clone()
