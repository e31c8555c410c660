"""An encoder, processor and decoder that learns a wave on a lattice, as mesh and weather models are written.

The graph is in buffers and the batches are plain tensors. The only change from plain Lightning is the strategy.
"""

import argparse

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_scalegnn import ScaleGNNStrategy

WIDTH, ROLLOUT, TIME_STEP = 32, 2, 0.5


def lattice(side: int) -> tuple[Tensor, Tensor, Tensor]:
    """The senders, receivers and offsets of a square's edges. The nodes are numbered row by row."""
    ids = torch.arange(side * side).view(side, side)
    first = torch.cat([ids[:, :-1].flatten(), ids[:-1].flatten()])
    second = torch.cat([ids[:, 1:].flatten(), ids[1:].flatten()])
    senders, receivers = torch.cat([first, second]), torch.cat([second, first])
    positions = torch.stack([ids // side, ids % side], -1).view(-1, 2).float()
    return senders, receivers, positions[senders] - positions[receivers]


def waves(side: int, count: int, seed: int) -> TensorDataset:
    """Random heights and velocities, `[count, nodes, 2]`, and those of the next steps."""
    senders, receivers, _ = lattice(side)
    states = [torch.randn(count, side * side, 2, generator=torch.Generator().manual_seed(seed))]
    for _ in range(ROLLOUT):
        height, velocity = states[-1].unbind(-1)
        pull = torch.zeros_like(height).index_add_(1, receivers, height[:, senders] - height[:, receivers])
        velocity = velocity + TIME_STEP * pull / 4
        states.append(torch.stack([height + TIME_STEP * velocity, velocity], -1))
    return TensorDataset(states[0], torch.stack(states[1:], 1))


def mlp(inputs: int, outputs: int = WIDTH) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.SiLU(), nn.Linear(WIDTH, outputs))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.of_edges, self.of_nodes = mlp(3 * WIDTH), mlp(2 * WIDTH)

    def forward(self, h: Tensor, e: Tensor, senders: Tensor, receivers: Tensor) -> tuple[Tensor, Tensor]:
        e = e + self.of_edges(torch.cat([e, h[:, senders], h[:, receivers]], -1))
        return h + self.of_nodes(torch.cat([h, torch.zeros_like(h).index_add_(1, receivers, e)], -1)), e


class Simulator(L.LightningModule):
    def __init__(self, side: int, blocks: int = 1) -> None:
        super().__init__()
        for name, value in zip(("senders", "receivers", "offsets"), lattice(side), strict=True):
            self.register_buffer(name, value)
        self.encode_nodes, self.encode_edges, self.decode = mlp(2), mlp(2), mlp(WIDTH, 2)
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))

    def forward(self, state: Tensor) -> Tensor:
        h, e = self.encode_nodes(state), self.encode_edges(self.offsets).expand(len(state), -1, -1)
        for block in self.blocks:
            h, e = block(h, e, self.senders, self.receivers)
        return state + self.decode(h)

    def error(self, state: Tensor, later: Tensor) -> Tensor:
        """Of a rollout."""
        predicted = [state := self(state) for _ in range(ROLLOUT)]
        return nn.functional.mse_loss(torch.stack(predicted, 1), later)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.error(*batch)

    def test_step(self, batch: list[Tensor]) -> None:
        state, later = batch
        self.log_dict({"test_error": self.error(*batch), "no_change": (later - state[:, None]).square().mean()})

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.01)


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--side", type=int, default=64)
    parser.add_argument("--steps", type=int, default=150)
    options = parser.parse_args(arguments)

    L.seed_everything(0)
    model = Simulator(options.side)
    trainer = L.Trainer(
        strategy=ScaleGNNStrategy(shard_tensors=True),
        devices=options.devices,
        max_steps=options.steps,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, DataLoader(waves(options.side, 32, seed=0), batch_size=2))
    return dict(trainer.test(model, DataLoader(waves(options.side, 4, seed=1), batch_size=2))[0])


if __name__ == "__main__":
    main()
