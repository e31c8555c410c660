"""chemprop's own MPNN, featurizer and batches, on generated molecules."""

import random
from functools import cache

import numpy as np
from chemprop import data, models, nn
from torch.utils.data import DataLoader

PACKAGE = "lightning.pytorch"
SMALL = 150  # molecules
FULL = 2000
OPTIONS = {"shard_tensors": True}
TRAINER: dict[str, object] = {}
_LINKS = ["C", "CC", "N", "CO", "C(C)", "C(=O)", "C(F)", "C=C", "c1ccc(cc1)", "C1CCN(CC1)"]
_WITHOUT_BONDS = ["C", "[Na+].[Cl-]"]
_KINDS = 100


def module(size: int) -> models.MPNN:
    return models.MPNN(nn.BondMessagePassing(), nn.MeanAggregation(), nn.RegressionFFN(), batch_norm=True)


def loader(size: int, count: int, stage: str = "fit") -> DataLoader:
    batches = [random.Random(seed).choices(_molecules(), k=size + seed) for seed in range(count)]
    return DataLoader(batches, batch_size=None, collate_fn=data.collate_batch)


@cache
def _molecules() -> list:
    """Chains of about 20 atoms, whose target is their share of carbon."""
    rng = random.Random(0)
    chains = ["".join(rng.choices(_LINKS, k=rng.randint(5, 11))) for _ in range(_KINDS)]
    points = [
        data.MoleculeDatapoint.from_smi(smiles, np.array([smiles.upper().count("C") / len(smiles)]))
        for smiles in [*chains, *_WITHOUT_BONDS]
    ]
    dataset = data.MoleculeDataset(points)
    return [dataset[index] for index in range(len(dataset))]
