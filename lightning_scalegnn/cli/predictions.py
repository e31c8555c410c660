"""Writes predictions from inside the run, since forked or spawned ranks cannot return them."""

import os
from pathlib import Path
from typing import Any

import lightning.pytorch
import numpy as np
import pytorch_lightning
import torch

from lightning_scalegnn.cli.mistakes import Mistake


class PredictionWriter(  # type: ignore[misc]
    lightning.pytorch.callbacks.BasePredictionWriter, pytorch_lightning.callbacks.BasePredictionWriter
):
    def __init__(self, path: str) -> None:
        super().__init__("epoch")
        self.path = Path(path).expanduser()
        if self.path.suffix not in (".npy", ".pt"):
            raise Mistake(f"`--output` is {path}, but must end in .npy (one array) or .pt (any result).")
        if self.path.is_dir() or not os.access(self.path.parent, os.W_OK):
            raise Mistake(f"`--output` is {path}, which cannot be written. Name a file in a folder that exists.")

    def write_on_epoch_end(self, trainer: Any, pl_module: Any, predictions: Any, batch_indices: Any) -> None:
        if not trainer.is_global_zero:
            return
        are_rows = all(isinstance(batch, torch.Tensor) and batch.ndim for batch in predictions)
        result = torch.cat(predictions) if are_rows else predictions
        path = self.path if are_rows else self.path.with_suffix(".pt")
        partial = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            with partial.open("wb") as file:
                if path.suffix == ".npy":
                    np.save(file, (result.float() if result.dtype == torch.bfloat16 else result).numpy())
                else:
                    torch.save(result, file)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        print(f"Wrote the predictions to {path}.")
