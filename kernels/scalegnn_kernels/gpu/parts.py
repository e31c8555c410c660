"""A share of a call's arguments, on which torch's form must show its speed before it gets them all."""

import math

import torch
from torch import Tensor


def of_rows(table: Tensor, share: float) -> Tensor:
    return table[: math.ceil(share * len(table))]


def of_optional(table: Tensor | None, share: float) -> Tensor | None:
    return None if table is None else of_rows(table, share)


def of_pattern(indptr: Tensor, indices: Tensor, num_cols: int, share: float) -> tuple[Tensor, Tensor]:
    """It fits `of_rows` of the tables by row, by column and by entry. Its rows are of equal length."""
    num_rows = len(of_rows(indptr[1:], share))
    columns = of_rows(indices, share) % math.ceil(share * num_cols)
    return torch.arange(num_rows + 1, device=indptr.device) * len(columns) // num_rows, columns
