"""neural-lam's own GraphLAM, graph and LightningModule, on generated fields over a square grid."""

import contextlib
import datetime
import sys
import tempfile
from pathlib import Path
from types import UnionType
from typing import Any

import neural_lam
import numpy as np
import torch
import xarray as xr
from neural_lam import config, create_graph, models
from torch import Tensor
from torch.utils.data import DataLoader
from torch_geometric import inspector

PACKAGE = "pytorch_lightning"
SMALL = 48  # points along a side
FULL = 200
OPTIONS = {"shard_tensors": True}
TRAINER: dict[str, object] = {}
_VARIABLES = {"state": 8, "forcing": 2, "static": 2}
_FORCING_STEPS = 3  # the past, the present and the next
_SAMPLES = 2  # of a batch
_BORDER = 2
_GRAPH = "multiscale"


def _type_repr(annotation: object, names: dict[str, Any], pygs: Any = inspector.type_repr) -> str:
    """neural-lam's layer has annotations such as `int | None`, on which PyG's own function fails."""
    return repr(annotation) if isinstance(annotation, UnionType) else pygs(annotation, names)


inspector.type_repr = _type_repr


class Fields:
    """What the models ask of a datastore. All variables are standardised already."""

    step_length = datetime.timedelta(hours=3)

    def __init__(self, side: int) -> None:
        self.side = side
        self.num_grid_points = side * side
        # A large graph takes long to build, so it is kept with the environment.
        self.root_path = Path(sys.prefix, "share", f"neural-lam-{neural_lam.__version__}-{side}")
        self.xy = np.stack(np.meshgrid(*[np.arange(float(side))] * 2, indexing="ij"), -1)
        is_border = ((self.xy < _BORDER) | (self.xy >= side - _BORDER)).any(-1)
        self.boundary_mask = xr.DataArray(is_border.reshape(-1).astype(int))

    def get_num_data_vars(self, category: str) -> int:
        return _VARIABLES[category]

    def get_vars_names(self, category: str) -> list[str]:
        return [f"{category}_{number}" for number in range(_VARIABLES[category])]

    def get_vars_units(self, category: str) -> list[str]:
        return ["1"] * _VARIABLES[category]

    def get_xy_extent(self, category: str) -> list[float]:
        return [0, self.side - 1, 0, self.side - 1]

    def get_dataarray(self, category: str, split: str | None, standardize: bool = False) -> xr.DataArray:
        """The static variables, which are the coordinates."""
        return xr.DataArray(self.xy.reshape(-1, 2) / self.side)

    def get_standardization_dataarray(self, category: str) -> xr.Dataset:
        values = {"mean": 0.0, "std": 1.0, "diff_mean_standardized": 0.0, "diff_std_standardized": 1.0}
        count = _VARIABLES[category]
        return xr.Dataset({f"{category}_{name}": ("feature", np.full(count, value)) for name, value in values.items()})


class Forecasts(models.ForecasterModule):
    """neural-lam's module has no step for `predict`."""

    def predict_step(self, batch: Any, _: int) -> Tensor:
        return self.common_step(batch)[0]


def module(size: int) -> Forecasts:
    fields = Fields(size)
    _build_graph(fields)
    limits = {"output_clamping_lower": {"state_0": -2.0, "state_1": -2.0}, "output_clamping_upper": {"state_0": 2.0}}
    forecaster = models.ARForecaster(models.GraphLAM(fields, _GRAPH, **limits), fields)
    return Forecasts(forecaster, config.NeuralLAMConfig(config.DatastoreSelection("mdp", "")), fields)


def loader(size: int, count: int, stage: str = "fit") -> DataLoader:
    """Training predicts one step, and evaluation two. The grid is the module's, so every batch has its size."""
    batches = [_waves(size, 1 if stage == "fit" else 2, seed) for seed in range(count)]
    return DataLoader(batches, batch_size=None, collate_fn=tuple)


def _build_graph(fields: Fields) -> None:
    """Several ranks may do so at once, and the first to finish wins."""
    folder = fields.root_path / "graph" / _GRAPH
    if folder.exists():
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        create_graph.create_graph(f"{scratch}/graph", fields.xy)
        with contextlib.suppress(OSError):
            Path(scratch, "graph").rename(folder)


def _waves(side: int, steps: int, seed: int) -> tuple[Tensor, ...]:
    """Two states, the states that follow, their forcing and their times."""
    generator = torch.Generator().manual_seed(seed)
    xy = torch.from_numpy(Fields(side).xy).float().view(-1, 2) / side
    directions = 6 * torch.randn(_SAMPLES, 1, 2, _VARIABLES["state"], generator=generator)
    times = torch.arange(2 + steps)
    states = (xy @ directions + 0.5 * times.view(-1, 1, 1)).sin()
    forcing = torch.randn(_SAMPLES, steps, len(xy), _FORCING_STEPS * _VARIABLES["forcing"], generator=generator)
    return states[:, :2].clone(), states[:, 2:].clone(), forcing, times[2:].repeat(_SAMPLES, 1)
