"""Catches ranks that were given different versions, options or graphs, before any of that leads to a hang."""

import sys
from collections.abc import Mapping
from functools import cache
from importlib.metadata import PackageNotFoundError, version

from lightning_scalegnn.comm import Group
from lightning_scalegnn.graph.fingerprint import fingerprint
from lightning_scalegnn.loaders.drop_in import SAME_SEEDS
from lightning_scalegnn.sampling import Sampler

_PACKAGES = ("lightning-scalegnn", "torch", "torch-geometric", "lightning", "torchmetrics")
_GRAPH_ADVICE = " If the script draws any of it at random, such as a split, seed that; or give all ranks one store."


def require_alike(everyone: Group, values: Mapping[str, object], advice: str = "") -> None:
    """Collective. Every rank raises."""
    reports = everyone.all_gather_object({name: str(value) for name, value in values.items()})
    for name in dict.fromkeys(name for report in reports for name in report):
        ranks: dict[str, list[int]] = {}
        for rank, report in enumerate(reports):
            ranks.setdefault(report.get(name, "missing"), []).append(rank)
        if len(ranks) > 1:
            found = ", but ".join(
                f"{value} on ranks {members[:8]}{'...' * (len(members) > 8)}" for value, members in ranks.items()
            )
            raise ValueError(f"The ranks differ in {name}: it is {found}. Give every rank the same.{advice}")


@cache
def versions() -> dict[str, str]:
    found = {"the version of Python": ".".join(map(str, sys.version_info[:2]))}
    for package in _PACKAGES:
        try:
            found[f"the version of {package}"] = version(package)
        except PackageNotFoundError:  # It runs from a checkout.
            found[f"the version of {package}"] = "unknown"
    return found


def require_same_samples(everyone: Group, sampler: Sampler, is_drop_in: bool = False) -> None:
    if everyone.size > 1:
        contents = {f"the graph's {name}": value for name, value in fingerprint(sampler.graph).items()}
        require_alike(everyone, contents, _GRAPH_ADVICE)
        owner = "loader" if is_drop_in else "DataModule"
        options = {f"the {owner}'s `{name}`": value for name, value in sampler.options().items()}
        require_alike(everyone, options, SAME_SEEDS if is_drop_in else "")
