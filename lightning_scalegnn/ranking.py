"""Each query's best items by dot product, a block of scores at a time, on sharded or ordinary tensors."""

from collections.abc import Iterator

import torch
from torch import Tensor

import scalegnn_kernels as kernels
from lightning_scalegnn.ops.executor import Executor
from lightning_scalegnn.sampling import served
from lightning_scalegnn.tensor import Layout, Route, ShardedTensor, checked_positions, share
from lightning_scalegnn.tensor.sharded import operands
from lightning_scalegnn.utils.brackets import no_model

_ITEMS, _SCORES, _GROUP = 1 << 16, 1 << 22, 32  # at once; and the scores that one maximum stands for


@torch.no_grad()
@no_model
def top_k(queries: Tensor, items: Tensor, k: int, exclude: Tensor | None = None) -> Tensor:
    """The rows of `items` with the `k` highest dot products for each query, best first, as `[queries, k]`.

    Args:
        exclude: `[2, pairs]`, queries and items that may not be matched. Where too few items are left, -1 fills up.
    """
    ranking = _Ranking(queries, items, k, exclude)
    best = ranking.best(None)
    return best if ranking.rows is None else ShardedTensor(best, ranking.rows)


@torch.no_grad()
@no_model
def rank_links(
    queries: Tensor, items: Tensor, positives: Tensor, k: int, exclude: Tensor | None = None
) -> dict[str, Tensor]:
    """`recall`, `ndcg`, `mrr` and `hits` of `top_k`, each a mean over the queries that have a positive.

    Args:
        items: All of them. Those of a sample are refused.
        positives: `[2, pairs]`, queries and the items that they should find.
    """
    _refuse_sample(items)
    _refuse_missing_edges(exclude)
    ranking = _Ranking(queries, items, k, exclude, positives)
    query, item = ranking.own_pairs("positives", positives)
    keys = (query * len(items) + item).unique()
    asking, wanted = (keys // max(len(items), 1)).unique_consecutive(return_counts=True)
    best = ranking.best(asking)
    found = (torch.isin(asking[:, None] * len(items) + best, keys) & (best >= 0)).float()
    places = torch.arange(1, k + 1, device=found.device)
    gains, hits = 1 / (places + 1).log2(), found.sum(1)
    ideal = (gains * (places <= wanted[:, None])).sum(1)  # CUDA refuses a float `cumsum` in a deterministic run.
    scores = hits / wanted, (found * gains).sum(1) / ideal, (found / places).amax(1), hits > 0, torch.ones_like(hits)
    sums = torch.stack([score.sum(dtype=torch.float64) for score in scores])
    sums = sums if ranking.rows is None else ranking.rows.group.all_reduce(sums)
    return dict(zip(("recall", "ndcg", "mrr", "hits"), (sums[:-1] / sums[-1].clamp(min=1)).float(), strict=True))


def _refuse_sample(items: Tensor) -> None:
    """A sample holds its pairs' targets and few other items, so that any model would find them."""
    count = len(items)
    rows = items.rows if isinstance(items, ShardedTensor) else None
    while rows is not None and rows.taken_from is not None:  # as in `z[is_item]`
        rows = rows.taken_from.layout
        count = rows.length
    if (total := served.sampled_from(count)) is not None:
        raise ValueError(
            f"`rank_links` got items from a sample, which has {count:,} of the graph's {total:,} such nodes, so its "
            "scores would be too high. Rank on the whole graph: drop `eval_batch_size`, `eval_num_neighbors`, "
            "`disjoint` and `time_attr`. Or pass the embeddings of all items, and name the positives by `n_id`. "
            "A model that sums over neighbours gets samples by default: train it with `rescale=True`, or pass "
            "`eval_num_neighbors='all'`."
        )


def _refuse_missing_edges(exclude: Tensor | None) -> None:
    if exclude is not None and exclude.numel() == 0 and served.lacks_edges_of_pairs():
        raise ValueError(
            "`rank_links` got no pairs to exclude, and this batch lacks the edges of its pairs' type, since their "
            "fan-outs are 0. Known edges would then outrank the positives. Pass your graph's own `edge_index` as "
            "`exclude`; or, if the model does not read those edges, `eval_num_neighbors='all'` to the DataModule."
        )


class _Ranking:
    """A rank keeps its queries, and all items pass by, never more than a share of them at once."""

    def __init__(self, queries: Tensor, items: Tensor, k: int, exclude: Tensor | None, *others: Tensor) -> None:
        if queries.ndim != 2 or queries.shape[1:] != items.shape[1:]:
            raise ValueError(
                f"`queries` and `items` have the shapes {list(queries.shape)} and {list(items.shape)}, but must be "
                "matrices of one width."
            )
        if type(k) is not int or k < 1:
            raise ValueError(f"`k` is {k!r}, but must be a whole number of 1 or more.")
        queries, items = operands((queries, items))
        like = next((t.rows for t in (queries, items, exclude, *others) if isinstance(t, ShardedTensor)), None)
        self.rows, self._item_rows = (like and _rows(tensor, like, 0) for tensor in (queries, items))
        self._queries = queries if self.rows is None else share(queries, self.rows, 0)
        self._items = items if self._item_rows is None else share(items, self._item_rows, 0)
        self._k, self._sizes = k, (len(queries), len(items))
        empty = torch.empty(2, 0, dtype=torch.long, device=queries.device)
        self._excluded = tuple(empty) if exclude is None else self.own_pairs("exclude", exclude)

    def own_pairs(self, name: str, pairs: Tensor) -> tuple[Tensor, Tensor]:
        """Those of this rank's queries: the query's local row, and the item's position."""
        if pairs.ndim != 2 or len(pairs) != 2 or pairs.is_floating_point():
            raise ValueError(
                f"`{name}` is {pairs.dtype} of shape {list(pairs.shape)}, but must be [2, pairs] of integers."
            )
        if self.rows is None or self._item_rows is None:
            for ids, size in zip(pairs, self._sizes, strict=True):
                if len(outside := ids[(ids < 0) | (ids >= size)]):
                    raise IndexError(f"`{name}` holds {int(outside[0])}, but there are only {size} such rows.")
            return pairs[0].long(), pairs[1].long()
        queries, items = Executor.plain(share(pairs, _rows(pairs, self.rows, 1), 1))
        route = Route(self.rows, checked_positions(self.rows, queries), merge=False)
        return route.indices, route.send(checked_positions(self._item_rows, items))

    def best(self, asking: Tensor | None) -> Tensor:
        """For these local queries, which ascend; or for all."""
        k, device, dtype = self._k, self._queries.device, torch.promote_types(self._queries.dtype, torch.float32)
        asking = torch.arange(len(self._queries), device=device) if asking is None else asking
        query, item = (ids[torch.isin(self._excluded[0], asking)] for ids in self._excluded)
        query, order = torch.searchsorted(asking, query).sort()
        item = item[order]
        scores = torch.full((len(asking), k), -torch.inf, dtype=dtype, device=device)
        best = torch.full((len(asking), k), -1, device=device)
        for positions, block in self._blocks():
            columns = torch.searchsorted(positions, item).clamp_(max=len(positions) - 1)
            rows, columns = (ids[positions[columns] == item] for ids in (query, columns))
            step, block = max(1, _SCORES // len(positions)), block.to(dtype).t().contiguous()
            for start in range(0, len(asking), step):
                run = slice(start, start + step)
                first, end = torch.searchsorted(rows, rows.new_tensor([start, start + step])).tolist()
                products = kernels.matmul(Executor.plain(self._queries.index_select(0, asking[run])).to(dtype), block)
                products[rows[first:end] - start, columns[first:end]] = -torch.inf
                values, where = _candidates(products, k)
                scores[run], winners = torch.cat([scores[run], values], 1).topk(k)
                best[run] = torch.cat([best[run], positions[where]], 1).gather(1, winners)
        return best.masked_fill_(scores == -torch.inf, -1)

    def _blocks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Items, in ascending positions."""
        rows, count = self._item_rows, self._sizes[1]
        rounds = max(-(-count // _ITEMS), 1 if rows is None else rows.group.size)
        positions = torch.arange(count, device=self._items.device) if rows is None else rows.positions()
        for turn in range(rounds):
            run = slice(len(positions) * turn // rounds, len(positions) * (turn + 1) // rounds)
            where, block = positions[run], Executor.plain(self._items[run])
            if rows is not None:
                counts = [size * (turn + 1) // rounds - size * turn // rounds for size in rows.counts()]
                where, block = (rows.group.all_gather(part, counts) for part in (where, block))
            if len(where):
                where, order = where.sort()
                yield where, block.index_select(0, order)


def _rows(tensor: Tensor, like: Layout, dim: int) -> Layout:
    return tensor.rows if isinstance(tensor, ShardedTensor) else like.block_distributed(tensor.size(dim))


def _candidates(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Scores that include each row's best `k`, and their columns. Those lie in the `k` groups with the best maxima."""
    groups, device = scores.size(1) // _GROUP, scores.device
    if groups <= k:
        return scores, torch.arange(scores.size(1), device=device).expand_as(scores)
    leading = scores[:, : groups * _GROUP].view(-1, _GROUP, groups).amax(1).topk(k, sorted=False).indices
    members = (leading[:, :, None] + groups * torch.arange(_GROUP, device=device)).flatten(1)
    ungrouped = torch.arange(groups * _GROUP, scores.size(1), device=device).expand(len(scores), -1)
    columns = torch.cat([members, ungrouped], 1)
    return scores.gather(1, columns), columns
