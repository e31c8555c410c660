"""Which chunk each of a block's targets is in. Collective over the replica."""

import torch
from torch import Tensor

import scalegnn_kernels as kernels
from lightning_scalegnn.ops.block import Block

_EDGE_WORK = 0.25  # in rows moved
# Chunks of scattered rows are slower to read and write, so they must save this many transfers for each row.
_SCATTER_COST = 0.25


def chunks_of_targets(block: Block, limit: int) -> list[Tensor]:
    """Each chunk's rows of the block, ascending. No rank owns more than `limit` rows of a chunk."""
    grid, matrix = block.grid, block.matrix
    (count,) = grid.replica.all_reduce_ints([-(-max(block.targets.fibre) // limit)], "max")
    if count <= 1:
        return [torch.arange(matrix.shape[0], device="cpu")]
    work = block.targets.reduce(_work(matrix, count)) + 1
    # The ranks along y have the same targets, and the first one's edges are a fair sample of theirs.
    groups = kernels.cluster_rows(matrix, count) if grid.y.rank == 0 else torch.zeros(matrix.shape[0], device="cpu")
    groups = grid.y.all_reduce(groups.int()).narrow(0, block.targets.start, len(work))
    in_order, grouped = (_balanced(block, work, key, count, limit) for key in (torch.zeros_like(groups), groups))
    named = [sum(len(named_columns(matrix, rows)) for rows in chunks) for chunks in (in_order, grouped)]
    before, after, rows = grid.replica.all_reduce_ints([*named, matrix.shape[0]])
    return grouped if after + _SCATTER_COST * rows < before else in_order


def named_columns(matrix: kernels.Csr, rows: Tensor) -> Tensor:
    return matrix.with_values(None).take_rows(rows).used_columns()


def _work(matrix: kernels.Csr, chunks: int) -> Tensor:
    """Of each row: its edges, and its share of fetching their sources, which the rows of a chunk split."""
    sharers = (matrix.indices.bincount(minlength=matrix.num_cols) / chunks).clamp_(min=1)
    return kernels.spmm(matrix.with_values(None), (_EDGE_WORK + 1 / sharers).float()[:, None])[:, 0]


def _balanced(block: Block, work: Tensor, key: Tensor, count: int, limit: int) -> list[Tensor]:
    """Each rank's rows, in the order of `key`, cut into runs of equal work. Hubs make others long, and so add runs."""
    parts = block.targets.fibre
    orders = [part.argsort(stable=True) for part in key.split(parts)]
    ordered = [part[order].double() for part, order in zip(work.split(parts), orders, strict=True)]
    shares = [(part.cumsum(0) - part / 2) / part.sum() for part in ordered]
    while True:
        labels = [(share * count).long() for share in shares]
        longest = max(int(part.bincount(minlength=1).max()) for part in labels)
        if block.grid.replica.all_reduce_ints([longest], "max")[0] <= limit:
            break
        count += 1 + count // 8
    of_fibre = [torch.empty_like(part).index_copy_(0, order, part) for part, order in zip(labels, orders, strict=True)]
    of_block = block.targets.gather(torch.cat(of_fibre))
    return list(of_block.argsort(stable=True).split(of_block.bincount(minlength=count).tolist()))
