"""Catches ranks whose weights drift apart. Each rank steps its own optimizer, so nothing else would show that."""

import inspect
import re
import zlib
from argparse import Namespace
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_scalegnn.comm import Group
from lightning_scalegnn.embedding.optimizer import is_table
from lightning_scalegnn.session.agreement import require_alike
from lightning_scalegnn.session.options import Driver
from lightning_scalegnn.tensor import ShardedTensor

_SEARCH_ADVICE = " Every rank runs the script, so a search that draws its settings at random needs a seed."
_IGNORE_ADVICE = " If it is meant to differ, as a start time is, name it in `save_hyperparameters(ignore=...)`."
_OF_PROCESS = re.compile(r"seed|(^|_)(rank|gpu|device|id|pid|port|time|timestamp|master|main|version)($|_)")
# Text under such a name labels a run, or says where it is. So does text that looks like a path or has a long number.
_LABEL = re.compile(
    r"^name$|(dir|path|file)$|folder|ckpt|checkpoint|host|addr|url|uuid|hash|stamp|wandb|prefix|suffix|"
    r"(^|_)(run|exp|experiment|job|trial|log|logger|save|out|output|tags?|notes?|comment|desc|project|group|date)($|_)"
)
_PATH_OR_STAMP = re.compile(r"[/\\]|\d{4}|\d:\d")
# Of a parameter's norm. Ranks with other processors or thread counts may round an optimizer's step differently.
_TOLERANCE = 1e-4


def require_same_settings(everyone: Group, driver: Driver) -> None:
    """Collective. Every rank raises."""
    if everyone.size > 1:
        require_alike(everyone, _settings(driver), _SEARCH_ADVICE)


def _settings(driver: Driver) -> dict[str, object]:
    settings: dict[str, object] = {}
    for number, optimizer in enumerate(driver.optimizers()):
        settings[f"the class of optimizer {number}"] = type(optimizer).__name__
        for index, group in enumerate(optimizer.param_groups):
            owner = f"group {index} of optimizer {number}"
            settings |= {f"the number of parameters in {owner}": len(group["params"])}
            settings |= _plain({name: group.get(name) for name in optimizer.defaults}, owner)  # not a user's labels
    for number, scheduler in enumerate(driver.schedulers()):
        settings[f"the class of scheduler {number}"] = type(scheduler).__name__
        arguments = inspect.signature(type(scheduler)).parameters
        settings |= _plain({name: vars(scheduler).get(name) for name in arguments}, f"scheduler {number}")
    return settings


def require_same_hyperparameters(everyone: Group, module: nn.Module, hparams: Mapping[str, object]) -> None:
    """Collective. Ranks with other settings would each compute their rows of another model, with equal weights.

    Names, paths and seeds in `hparams` may differ on purpose, so those are not compared.
    """
    if everyone.size == 1:
        return
    require_alike(everyone, dict(_hyperparameters("hparams", hparams)), _SEARCH_ADVICE + _IGNORE_ADVICE)
    settings = _layer_settings(module)
    if not everyone.agree(repr(settings)):  # Gathering them all would be slow on many ranks.
        require_alike(everyone, settings, _SEARCH_ADVICE)


def _hyperparameters(owner: str, values: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    for name, value in values.items():
        if isinstance(value, Namespace):
            value = vars(value)
        if isinstance(value, Mapping):
            if not (_LABEL.search(str(name).lower()) or _OF_PROCESS.search(str(name).lower())):
                yield from _hyperparameters(f"{owner}.{name}", value)
        elif _is_setting(str(name).lower(), value):
            yield f"`{owner}.{name}`", value


def _is_setting(name: str, value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(_is_setting(name, item) for item in value)
    if isinstance(value, str):
        return not (_OF_PROCESS.search(name) or _LABEL.search(name) or _PATH_OR_STAMP.search(value))
    return isinstance(value, float) or (isinstance(value, int) and _OF_PROCESS.search(name) is None)


def _layer_settings(module: nn.Module) -> dict[str, object]:
    """Of torch's and PyG's layers. The attributes of a user's own may be anything."""
    settings: dict[str, object] = {}
    for name, layer in module.named_modules():
        if type(layer).__module__.startswith(("torch.nn.", "torch_geometric.nn.")):
            public = {key: value for key, value in vars(layer).items() if not key.startswith("_")}
            settings[f"the class of the layer `{name}`"] = type(layer).__name__
            for key, value in public.items():
                if isinstance(value, bool | int | float | str):
                    settings[f"`{name}.{key}`"] = value
    return settings


def _plain(values: Mapping[str, object], owner: str) -> dict[str, object]:
    """The text of any other object may hold its address."""

    def is_plain(value: object) -> bool:
        if isinstance(value, tuple | list):
            return all(map(is_plain, value))
        return value is None or isinstance(value, bool | int | float | str)

    values = {name: v.item() if isinstance(v, Tensor) and v.ndim == 0 else v for name, v in values.items()}
    return {f"`{name}` of {owner}": value for name, value in values.items() if is_plain(value)}


@torch.no_grad()
def require_same_weights(everyone: Group, module: nn.Module, driver: Driver, epoch: int) -> None:
    """Collective. It compares the sum and the norm of each trained parameter that all ranks hold."""
    if everyone.size == 1:
        return
    trained = [p for optimizer in driver.optimizers() for group in optimizer.param_groups for p in group["params"]]
    weights = [
        p for p in trained if p.requires_grad and not (is_lazy(p) or is_table(p) or isinstance(p, ShardedTensor))
    ]
    # No other rank has a table's rows to compare, so the settings stand in for them, as a last row.
    settings = zlib.crc32(repr(_settings(driver)).encode()) if any(map(is_table, trained)) else 0
    own = torch.tensor([[settings, 0]], dtype=torch.float64, device="cpu")
    if weights:
        sums = torch.stack([_checksums(weight).to(weights[0].device) for weight in weights])
        own = torch.cat([sums.cpu().nan_to_num(-1, -2, -3), own])
    highest, negated_lowest = everyone.all_reduce(torch.stack([own, -own]), "max")
    tolerances = torch.tensor([*(max(_TOLERANCE, torch.finfo(w.dtype).eps) for w in weights), 0], device="cpu")
    differs = (highest + negated_lowest).amax(1) > tolerances * highest[:, 1].abs()
    if differs.any():
        require_same_settings(everyone, driver)
    if differing := differs[:-1].nonzero()[:, 0].tolist():
        names = {id(p): f"`{name}`" for name, p in module.named_parameters()}
        name, (total, norm) = names.get(id(weights[differing[0]]), "a parameter"), own[differing[0]].tolist()
        require_alike(
            everyone,
            {f"{name} after epoch {epoch}": f"of sum {total:.9g} and norm {norm:.9g}"},
            f" {len(differing)} of the {len(weights)} trained parameters differ. Look for code that changes weights or "
            "gradients by `global_rank`, by a replica's own batch, or by random numbers without a seed.",
        )


def _checksums(weight: Tensor) -> Tensor:
    values = torch.view_as_real(weight) if weight.is_complex() else weight
    values = values if values.layout == torch.strided else values.to_sparse_coo().coalesce().values()
    return torch.stack([values.sum(dtype=torch.float64), torch.linalg.vector_norm(values, dtype=torch.float64)])
