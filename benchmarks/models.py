"""The models, and the training loop of the peers that have no Lightning."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

LAYERS, WIDTH, DROPOUT, LEARNING_RATE = 3, 256, 0.3, 0.003
ATTENTION_WIDTH, HEADS = 128, 8

# Gets each step's loss after the optimizer has run, and returns whether to stop.
AfterStep = Callable[[Tensor], bool]


class Batch(NamedTuple):
    x: Tensor
    graph: Any  # in the form that the model's layers take
    y: Tensor
    train_mask: Tensor


class ResidualGCN(nn.Module):
    """`conv(width, width)` builds a layer that is called as `layer(x, graph)`."""

    def __init__(
        self, features: int, classes: int, conv: Callable[..., nn.Module], width: int = WIDTH, dropout: float = DROPOUT
    ) -> None:
        super().__init__()
        self.first, self.last, self.dropout = nn.Linear(features, width), nn.Linear(width, classes), dropout
        self.convs = nn.ModuleList(conv(width, width) for _ in range(LAYERS))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(LAYERS))

    def forward(self, x: Tensor, graph: Any) -> Tensor:
        x = self.first(x)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = x + F.dropout(F.relu(norm(conv(x, graph))), self.dropout, self.training)
        return self.last(x)


class TwoLayerGCN(nn.Module):
    """Kipf and Welling's model. `dropouts` are those of the input and of the hidden layer."""

    def __init__(
        self,
        features: int,
        classes: int,
        conv: Callable[..., nn.Module],
        width: int = 16,
        dropouts: tuple[float, float] = (0.5, 0.5),
    ) -> None:
        super().__init__()
        self.first, self.last, self.dropouts = conv(features, width), conv(width, classes), dropouts

    def forward(self, x: Tensor, graph: Any) -> Tensor:
        x = F.relu(self.first(F.dropout(x, self.dropouts[0], self.training), graph))
        return self.last(F.dropout(x, self.dropouts[1], self.training), graph)


def sizes(graph: dict[str, Tensor]) -> tuple[int, int]:
    """The numbers of features and classes."""
    return graph["x"].size(1), int(graph["y"].max()) + 1


@torch.no_grad()
def with_fixed_weights(net: nn.Module) -> nn.Module:
    """The same weights in every library. Square ones are symmetric, as DGL stores PyG's transposed."""
    rng = np.random.default_rng(0)
    for name, parameter in net.named_parameters():
        if parameter.ndim == 2:
            weight = torch.from_numpy(rng.uniform(-1, 1, parameter.shape)) / parameter.size(1) ** 0.5
            parameter.copy_(weight + weight.T if weight.size(0) == weight.size(1) else weight)
        elif name.endswith("bias"):
            parameter.zero_()
    return net


def masked_loss(out: Tensor, batch: Any) -> Tensor:
    return F.cross_entropy(out[batch.train_mask], batch.y[batch.train_mask])


def train(net: nn.Module, batches: Iterable[Batch], after_step: AfterStep, lr: float = LEARNING_RATE) -> None:
    optimizer = torch.optim.Adam(net.parameters(), lr)
    for batch in batches:
        optimizer.zero_grad()
        loss = masked_loss(net(batch.x, batch.graph), batch)
        loss.backward()
        optimizer.step()
        loss = loss.detach()  # Its autograd graph would keep this sample alive through the next step.
        if after_step(loss):
            return


def score(out: Tensor, y: Tensor) -> float:
    """In percent: ROC AUC for two classes, and otherwise accuracy."""
    from torchmetrics.functional.classification import binary_auroc

    return 100 * float(
        binary_auroc(out.softmax(1)[:, 1], y) if out.size(1) == 2 else (out.argmax(1) == y).float().mean()
    )


def forever(loader: Iterable[Any]) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(loader))
