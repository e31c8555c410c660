"""A small interatomic potential that learns the energies and forces of a periodic crystal of 100,000 atoms.

The model finds its own edges in `forward`. The only change from plain Lightning is the strategy.
"""

import argparse
import math

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_scalegnn import ScaleGNNStrategy, radius_graph

WIDTH, BASIS, CUTOFF = 16, 8, 1.6
STEPS = torch.tensor([[1.0, 0.0, 0.0], [0.1, 1.0, 0.0], [0.0, 0.1, 1.0]])  # from a site to the next, along each axis
RATTLE = 0.05


def crystal(sides: list[int], seed: int) -> dict[str, Tensor]:
    """Two species on a sheared lattice, a little off their sites. A Morse bond ties each atom to the next six."""
    sites = torch.stack(torch.meshgrid([torch.arange(side) for side in sides], indexing="ij"), -1)
    offsets = RATTLE * torch.randn(sites.shape, generator=torch.Generator().manual_seed(seed))
    offsets.requires_grad_()
    lengths = torch.stack([(step + offsets.roll(-1, axis) - offsets).norm(dim=-1) for axis, step in enumerate(STEPS)])
    energy = (1 - (1 - lengths).exp()).square().sum()
    [slopes] = torch.autograd.grad(energy, offsets)
    return {  # The atoms are numbered plane by plane, so most of a rank's neighbours are its own atoms.
        "pos": (sites.float() @ STEPS + offsets.detach()).view(-1, 3),
        "species": (sites.sum(-1) % 2).flatten(),
        "cell": torch.tensor(sides)[:, None] * STEPS,
        "energy": energy.detach(),
        "forces": -slopes.view(-1, 3),
    }


def radial_basis(lengths: Tensor) -> Tensor:
    """Bumps along the distance, which fade to nothing at the cutoff."""
    centres = torch.linspace(CUTOFF / 2, CUTOFF, BASIS, device=lengths.device)
    fading = (1 + torch.cos(lengths * (math.pi / CUTOFF))) / 2
    return torch.exp(-((lengths - centres) * (BASIS / CUTOFF)).square()) * fading


class Interaction(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.filter = nn.Linear(BASIS, WIDTH, bias=False)
        self.update = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, h: Tensor, lengths: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        sums = h.new_zeros(h.shape).index_add_(0, targets, h[sources] * self.filter(radial_basis(lengths)))
        return h + self.update(sums)


class Potential(L.LightningModule):
    def __init__(self, layers: int = 2) -> None:
        super().__init__()
        self.embedding = nn.Embedding(2, WIDTH)
        self.interactions = nn.ModuleList(Interaction() for _ in range(layers))
        self.readout = nn.Linear(WIDTH, 1)

    def forward(self, pos: Tensor, species: Tensor, cell: Tensor) -> Tensor:
        """The crystal's energy."""
        (sources, targets), shifts = radius_graph(pos, CUTOFF, cell=cell)
        lengths = (pos[sources] + shifts.to(pos.dtype) @ cell - pos[targets]).norm(dim=-1, keepdim=True)
        h = self.embedding(species)
        for interaction in self.interactions:
            h = interaction(h, lengths, sources, targets)
        return self.readout(h).sum()

    def errors(self, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The mean squared errors of the energy for each atom, and of the forces."""
        with torch.enable_grad():
            pos = batch["pos"].detach().requires_grad_()
            energy = self(pos, batch["species"], batch["cell"])
            [slopes] = torch.autograd.grad(energy, pos, create_graph=self.training)
        return ((energy - batch["energy"]) / len(pos)).square(), (-slopes - batch["forces"]).square().mean()

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        of_energy, of_forces = self.errors(batch)
        return of_energy + 100 * of_forces

    def test_step(self, batch: dict[str, Tensor]) -> None:
        of_energy, of_forces = self.errors(batch)
        errors = {"energy_error": of_energy, "force_error": of_forces, "no_forces": batch["forces"].square().mean()}
        self.log_dict(errors, batch_size=1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.01)


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=4)
    parser.add_argument("--memory-budget", help="such as 256MB")
    parser.add_argument("--plain", action="store_true", help="plain Lightning, on one device")
    parser.add_argument("--sides", type=int, nargs=3, default=[50, 50, 40], help="the atoms along each axis")
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args(arguments)

    L.seed_everything(0)
    model = Potential()
    trainer = L.Trainer(
        strategy="auto" if options.plain else ScaleGNNStrategy(shard_tensors=True, memory_budget=options.memory_budget),
        devices=1 if options.plain else options.devices,
        max_steps=options.steps,
        inference_mode=False,  # Forces are gradients, also in a test.
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, DataLoader([crystal(options.sides, seed) for seed in range(4)], batch_size=None))
    return dict(trainer.test(model, DataLoader([crystal(options.sides, seed=4)], batch_size=None))[0])


if __name__ == "__main__":
    main()
