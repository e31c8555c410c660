"""NequIP's own model and LightningModule, trained on energies and forces."""

from typing import Any

import torch
from nequip.data import AtomicDataDict as keys
from nequip.train import NequIPLightningModule
from nequip.utils.global_state import set_global_state
from torch import Tensor
from torch.utils.data import DataLoader

from benchmarks.public_projects import copper

PACKAGE = "lightning.pytorch"
SMALL = 2400  # atoms
FULL = 4800
OPTIONS = {"shard_tensors": True}
TRAINER = {"inference_mode": False}  # Forces are a gradient.


def module(size: int) -> Any:
    set_global_state()
    torch.set_default_dtype(torch.float64)  # Only the first call of that function does so.
    model = {
        "_target_": "nequip.model.NequIPGNNModel",
        "seed": 0,
        "model_dtype": "float32",
        "type_names": ["Cu"],
        "r_max": copper.CUTOFF,
        "num_layers": 3,
        "l_max": 1,
        "num_features": 32,
        "avg_num_neighbors": 18.0,
    }
    return NequIPLightningModule(
        model,
        num_datasets={"train": 1, "val": 1, "test": 0, "predict": 1},
        optimizer={"_target_": "torch.optim.Adam", "lr": 0.005, "eps": 1e-4},
        loss={"_target_": "nequip.train.EnergyForceLoss"},
        val_metrics={"_target_": "nequip.train.EnergyForceMetrics"},
    )


def loader(size: int, count: int, stage: str = "fit") -> DataLoader:
    return copper.loader(size, count, _batch)


def _batch(crystal: copper.Crystal) -> dict[str, Tensor]:
    num_atoms = len(crystal.positions)
    return {
        keys.POSITIONS_KEY: crystal.positions,
        keys.CELL_KEY: crystal.cell[None],
        keys.ATOM_TYPE_KEY: torch.zeros(num_atoms, dtype=torch.long),
        keys.BATCH_KEY: torch.zeros(num_atoms, dtype=torch.long),
        keys.NUM_NODES_KEY: torch.tensor([num_atoms]),
        keys.EDGE_INDEX_KEY: torch.stack([crystal.centres, crystal.neighbours]),
        keys.EDGE_CELL_SHIFT_KEY: crystal.shifts,
        keys.TOTAL_ENERGY_KEY: crystal.energy[None],
        keys.FORCE_KEY: crystal.forces,
    }
