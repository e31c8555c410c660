"""The gather from a table in two parts, against indexing the whole one."""

import torch

from scalegnn_kernels.gather import SplitRows

ROWS = 23
FIRST = 1000
# A row's dtype and shape, and whether it is widened. They reach each size of word, and a row wider than a tile.
TABLES = [
    (torch.float32, (100,), False),
    (torch.float16, (7,), False),
    (torch.float16, (8,), True),
    (torch.bfloat16, (3,), True),
    (torch.bool, (), False),
    (torch.int64, (), True),
    (torch.uint8, (5, 3), False),
    (torch.complex128, (300,), False),
]


def check_gather(device):
    for dtype, shape, widens in TABLES:
        table = (100 * torch.randn(ROWS, *shape) * (torch.rand(ROWS, *shape) < 0.7)).long().to(dtype)
        if dtype.is_floating_point:
            table[0, :3] = torch.tensor([torch.nan, -torch.inf, -0.0])
        is_cached = torch.arange(ROWS) % 3 == 1
        places = torch.where(is_cached, is_cached.cumsum(0) - 1, -(~is_cached).cumsum(0)).int()
        lock = torch.Tensor.pin_memory if device == "cuda" else torch.clone
        split = SplitRows(lock(table[~is_cached]), table[is_cached].to(device), places.to(device), FIRST, widens)
        uncached = SplitRows(lock(table), first=FIRST, widens=widens)
        expected = table.float() if widens and dtype.is_floating_point else table
        for rows in (split, uncached):
            for ids in (torch.arange(3 * ROWS).flip(0) % ROWS, torch.arange(0)):
                got = rows.take((ids + FIRST).to(device))
                assert got._base is None
                torch.testing.assert_close(got.cpu(), expected[ids], rtol=0, atol=0, equal_nan=True)
