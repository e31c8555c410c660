"""Recommendation on `gowalla`: Recall@20 of LightGCN and metapath2vec, and the time to a recall against PyG."""

import math
import time
from typing import Any

import lightning as L
import torch
import torch_geometric.nn as gnn
from torch import Tensor
from torch_geometric.utils import to_torch_csr_tensor

from benchmarks import graphs, lightning_runs
from benchmarks.harness import Options, Side, print_table, run_side
from benchmarks.measure import Measurement
from lightning_scalegnn import ScaleGNNDataModule, Walks, models, rank_links
from lightning_scalegnn.datasets import read_npz

PAIRS, BACK = ("user", "to", "item"), ("item", "rev_to", "user")
K, TARGET, L2 = 20, 0.15, 1e-4
BATCH_SIZES, RATE = (1 << 17, 1 << 16, 1 << 18), 0.05  # for the race
EPOCHS = 70
SETTINGS = [{"batch_size": 1 << 17, "lr": RATE, "negatives": 4, "l2": l2} for l2 in (1e-4, 4e-4, 1e-3)]


def run(options: Options) -> None:
    for path in graphs.real(options.data, "gowalla").values():
        _accuracy(options, path)
        _race(options, path)


def _accuracy(options: Options, path: str) -> None:
    print("\n## Recall@20 on gowalla, one run each")
    trials = [
        run_side(Side("search", lightgcn, chosen), options, path=path, is_held_out=True)[0] for chosen in SETTINGS
    ]
    best, chosen = max(zip(trials, SETTINGS, strict=True), key=lambda pair: pair[0]["best"].value)
    epochs = int(best["best epoch"].value)
    final, _ = run_side(
        Side("four ranks", lightgcn, chosen | {"epochs": epochs, "every": epochs}, ranks=4), options, path=path
    )
    others, _ = run_side(Side("metapath2vec", metapath2vec), options, path=path)
    rows = [["", "on", "Recall@20"]]
    for trial, tried in zip(trials, SETTINGS, strict=True):
        rows.append(
            [
                f"LightGCN, {tried}, epoch {trial['best epoch'].value:.0f}",
                "a held-out tenth",
                f"{trial['best'].value:.4f}",
            ]
        )
    rows.append([f"LightGCN on four ranks, {chosen}, {epochs} epochs", "test", f"{final['last'].value:.4f}"])
    print_table(rows + [[name, "test", f"{score.value:.4f}"] for name, score in others.items()])


def _race(options: Options, path: str) -> None:
    print(f"\n## Seconds of training until LightGCN's test Recall@20 is {TARGET}, on one rank, one run each")
    rows, fastest = [["", *(f"{size:,} pairs a step" for size in BATCH_SIZES)]], []
    for side in (Side("scalegnn", lightgcn), Side("PyG, sparse adjacency", pygs_lightgcn)):
        times: list[float] = []
        for size in BATCH_SIZES:  # A run that can no longer be its side's best is stopped.
            arguments = {
                "batch_size": size,
                "lr": RATE,
                "every": 2,
                "target": TARGET,
                "cap": min([options.cap, *times]),
            }
            times.append(run_side(side, options, path=path, **arguments)[0]["seconds"].value)
        rows.append([side.name, *("slower" if math.isinf(seconds) else f"{seconds:.1f}" for seconds in times)])
        fastest.append(min(times))
    print_table(rows)
    print(f"\nPyG takes {fastest[1] / fastest[0]:.1f} times as long.")


def _graph(path: str, is_held_out: bool = False) -> Any:
    """With the pairs to score as `test_edge_label_index`."""
    data = read_npz(path)
    if is_held_out:
        pairs = data[PAIRS].edge_index
        is_out = torch.randperm(pairs.size(1), generator=torch.Generator().manual_seed(0)) % 10 == 0
        data[PAIRS].edge_index, data[PAIRS].test_edge_label_index = pairs[:, ~is_out], pairs[:, is_out]
        data[BACK].edge_index = data[PAIRS].edge_index.flip(0)
    data[PAIRS].val_edge_label_index = data[PAIRS].test_edge_label_index
    return data


class _Clock:
    """Counts training time alone, from the end of the first step, which compiles."""

    def __init__(self, target: float, cap: float) -> None:
        self.target, self.cap, self.seconds, self._last = target, cap, 0.0, None
        self.scores: dict[int, float] = {}

    def step(self) -> bool:
        now = time.perf_counter()
        self.seconds, self._last = self.seconds + now - (self._last or now), now
        return self.seconds > self.cap

    def score(self, epoch: int, recall: float) -> bool:
        self.scores[epoch], self._last = recall, time.perf_counter()
        return recall >= self.target

    def results(self) -> dict[str, Measurement]:
        epoch, best = max(self.scores.items(), key=lambda pair: pair[1], default=(0, 0))
        figures = {"best": best, "best epoch": epoch, "last": [0, *self.scores.values()][-1]}
        figures["seconds"] = self.seconds if best >= self.target else math.inf
        return {name: Measurement(value) for name, value in figures.items()}


def _fit(module: Any, datamodule: Any, epochs: int, every: int, clock: _Clock) -> dict[str, Measurement]:
    def after_step(trainer: L.Trainer, *_: Any) -> None:
        trainer.should_stop |= clock.step()

    def after_validation(trainer: L.Trainer, _: Any) -> None:
        trainer.should_stop |= clock.score(trainer.current_epoch + 1, float(trainer.callback_metrics["val_recall"]))

    watch = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=after_step, on_validation_end=after_validation)
    quiet = dict.fromkeys(
        ("barebones", "logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    options = {"max_epochs": epochs, "check_val_every_n_epoch": every, "num_sanity_val_steps": 0}
    lightning_runs.trainer({"strict": True}, callbacks=[watch], **quiet, **options).fit(module, datamodule)
    return clock.results()


def _counts(data: Any) -> dict[str, int]:
    return {kind: store.num_nodes for kind, store in data.node_items()}


def lightgcn(
    path: str,
    batch_size: int,
    lr: float,
    negatives: int = 1,
    l2: float = L2,
    is_held_out: bool = False,
    epochs: int = EPOCHS,
    every: int = 10,
    target: float = math.inf,
    cap: float = math.inf,
) -> dict[str, Measurement]:
    torch.manual_seed(0)
    data = _graph(path, is_held_out)
    datamodule = ScaleGNNDataModule(data, edge_batch_size=batch_size, neg_sampling="triplet", neg_amount=negatives)
    return _fit(models.LightGCN(_counts(data), lr=lr, l2=l2, k=K), datamodule, epochs, every, _Clock(target, cap))


def pygs_lightgcn(
    path: str, batch_size: int, lr: float, every: int, target: float, cap: float
) -> dict[str, Measurement]:
    """The same start, loss and optimizer. The adjacency is normalised once, which is PyG's fastest way."""
    torch.manual_seed(0)
    data, clock = _graph(path), _Clock(target, cap)
    users, items = _counts(data).values()
    pairs = data[PAIRS].edge_index + torch.tensor([[0], [users]])
    edges, weights = gnn.conv.gcn_conv.gcn_norm(
        torch.cat([pairs, pairs.flip(0)], 1), None, users + items, add_self_loops=False
    )
    adj_t, model = (
        to_torch_csr_tensor(edges, weights, users + items),
        gnn.LightGCN(users + items, 64, 3, normalize=False),
    )
    torch.nn.init.normal_(model.embedding.weight, std=0.1)
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    for epoch in range(1, EPOCHS + 1):
        for batch in torch.randperm(pairs.size(1)).tensor_split(math.ceil(pairs.size(1) / batch_size)):
            user, item = pairs[:, batch]
            other = users + torch.randint(items, item.shape)
            scores = model(adj_t, torch.stack([user.repeat(2), torch.cat([item, other])]))
            optimizer.zero_grad()
            model.recommendation_loss(*scores.chunk(2), torch.cat([user, item, other]), L2 / 2).backward()
            optimizer.step()
            if clock.step():
                return clock.results()
        if epoch % every == 0:
            with torch.no_grad():
                if clock.score(epoch, _recall(data, *model.get_embedding(adj_t).split([users, items]))):
                    break
    return clock.results()


def metapath2vec(path: str) -> dict[str, Measurement]:
    """With the settings of the example config."""
    torch.manual_seed(0)
    data = _graph(path)
    datamodule = ScaleGNNDataModule(data, 512, walks=Walks([PAIRS, BACK], 20, 5, 2))
    learnt = _fit(models.MetaPath2Vec(_counts(data), k=K), datamodule, 5, 5, _Clock(math.inf, math.inf))
    users, items = _counts(data).values()
    popularity = data[PAIRS].edge_index[1].bincount(minlength=items).float()[:, None]
    return {
        "metapath2vec": learnt["last"],
        "the most popular items": Measurement(_recall(data, torch.ones(users, 1), popularity)),
    }


def _recall(data: Any, users: Tensor, items: Tensor) -> float:
    return float(rank_links(users, items, data[PAIRS].test_edge_label_index, K, data[PAIRS].edge_index)["recall"])
