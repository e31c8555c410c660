"""SchNetPack's own PaiNN and LightningModule, trained on energies and forces."""

from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, dataloader

from benchmarks.public_projects import copper

vars(dataloader).setdefault("T_co", TypeVar("T_co", covariant=True))  # SchNetPack imports it, and torch has dropped it.

import schnetpack as spk  # noqa: E402
from schnetpack import properties  # noqa: E402

PACKAGE = "pytorch_lightning"
SMALL = 2400  # atoms
FULL = 4800
OPTIONS = {"shard_tensors": True}
TRAINER = {"inference_mode": False}  # Forces are a gradient.
_WIDTH = 64


class Task(spk.task.AtomisticTask):
    """SchNetPack's module has no step for `predict`, and Lightning's own takes no gradient."""

    def predict_step(self, batch: dict[str, Tensor], _: int) -> dict[str, Tensor]:
        with torch.enable_grad():
            return {name: value.detach() for name, value in self(batch).items()}


def module(size: int) -> Any:
    radial_basis = spk.nn.GaussianRBF(20, copper.CUTOFF)
    model = spk.model.NeuralNetworkPotential(
        spk.representation.PaiNN(_WIDTH, 3, radial_basis, spk.nn.CosineCutoff(copper.CUTOFF)),
        input_modules=[spk.atomistic.PairwiseDistances()],
        output_modules=[spk.atomistic.Atomwise(_WIDTH, output_key=properties.energy), spk.atomistic.Forces()],
    )
    weights = {properties.energy: 1 / size**2, properties.forces: 1.0}
    outputs = [spk.task.ModelOutput(name, torch.nn.MSELoss(), weight, {}) for name, weight in weights.items()]
    return Task(model, outputs, optimizer_args={"lr": 0.001, "eps": 1e-4})


def loader(size: int, count: int, stage: str = "fit") -> DataLoader:
    return copper.loader(size, count, _batch)


def _batch(crystal: copper.Crystal) -> dict[str, Tensor]:
    num_atoms = len(crystal.positions)
    return {
        properties.idx: torch.tensor([0]),
        properties.n_atoms: torch.tensor([num_atoms]),
        properties.Z: torch.full((num_atoms,), copper.ATOMIC_NUMBER),
        properties.R: crystal.positions.float(),
        properties.cell: crystal.cell[None].float(),
        properties.idx_m: torch.zeros(num_atoms, dtype=torch.long),
        properties.idx_i: crystal.centres,
        properties.idx_j: crystal.neighbours,
        properties.offsets: (crystal.shifts @ crystal.cell).float(),
        properties.energy: crystal.energy.float(),
        properties.forces: crystal.forces.float(),
    }
