"""Rattled copper crystals with made-up labels, for the atomistic projects."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from ase.build import bulk
from matscipy.neighbours import neighbour_list
from torch import Tensor
from torch.utils.data import DataLoader

CUTOFF = 4.0  # Å, within which an atom has 18 neighbours
ATOMIC_NUMBER = 29
_CROSS_SECTION = (10, 10)  # in cubic cells of four atoms


class Crystal(NamedTuple):
    positions: Tensor
    cell: Tensor
    centres: Tensor  # of each edge
    neighbours: Tensor
    shifts: Tensor  # of each edge's neighbour, in cells
    energy: Tensor
    forces: Tensor


def loader(num_atoms: int, count: int, as_batch: Callable[[Crystal], dict[str, Tensor]]) -> DataLoader:
    """One crystal for each batch. Each pass gets copies, since the projects write to their batches."""
    return DataLoader([as_batch(crystal(num_atoms, seed)) for seed in range(count)], collate_fn=_copy_of_one)


def _copy_of_one(batches: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in batches[0].items()}


def crystal(num_atoms: int, seed: int) -> Crystal:
    """Each seed takes out a few more atoms, so that batches differ in size."""
    layers = num_atoms // (4 * _CROSS_SECTION[0] * _CROSS_SECTION[1])
    atoms = bulk("Cu", cubic=True).repeat((layers, *_CROSS_SECTION))
    generator = np.random.default_rng(seed)
    del atoms[generator.choice(len(atoms), seed, replace=False)]
    moves = 0.1 * generator.standard_normal((len(atoms), 3))
    atoms.positions += moves
    centres, neighbours, shifts = neighbour_list("ijS", atoms, CUTOFF)
    return Crystal(
        positions=torch.tensor(atoms.positions),
        cell=torch.tensor(atoms.cell.array),
        centres=torch.tensor(centres).long(),
        neighbours=torch.tensor(neighbours).long(),
        shifts=torch.tensor(shifts).double(),
        energy=torch.tensor([(moves**2).sum()]),
        forces=torch.tensor(-2 * moves),
    )
