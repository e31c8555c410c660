"""What the columns of `x` and `categories` stand for, and how a later graph's are matched to them by name."""

from typing import NamedTuple

import torch
from torch import Tensor


class Columns(NamedTuple):
    """Only a graph from tables has them.

    Attributes:
        features: The name of each column of `x`.
        categories: For each column of `categories`, the values that its codes from 1 stand for.
    """

    features: list[str]
    categories: dict[str, list[str]]

    def as_plain(self) -> dict[str, list]:
        """In lists, whose order a checksum of sorted JSON covers."""
        return {"features": self.features, "categories": [list(pair) for pair in self.categories.items()]}

    @classmethod
    def of_plain(cls, plain: dict[str, list] | None) -> "Columns | None":
        return None if plain is None else cls(plain["features"], dict(plain["categories"]))

    def counts(self) -> list[int]:
        return [len(values) for values in self.categories.values()]

    def are_numbered(self) -> bool:
        """As those of a table without a header are."""
        return bool(self.features) and not self.categories and all(map(str.isdecimal, self.features))


class Match:
    """Turns rows that have the columns `own` into rows that have those `wanted`. An unseen category becomes 0."""

    def __init__(self, own: Columns, wanted: Columns) -> None:
        advice = "If it is empty or mostly text, name it in `--feature-columns`, and not in `--categorical-columns`."
        features = _positions(own.features, wanted.features, "feature", advice)
        categories = _positions([*own.categories], [*wanted.categories], "categorical", "Pass `--categorical-columns`.")
        self.positions = {"x": torch.tensor(features).long(), "categories": torch.tensor(categories).long()}
        self._codes, values = [], list(own.categories.values())
        for position, known in zip(categories, wanted.categories.values(), strict=True):
            codes = {value: code for code, value in enumerate(known, 1)}
            self._codes.append(torch.tensor([0, *(codes.get(value, 0) for value in values[position])]))

    def apply(self, name: str, rows: Tensor) -> Tensor:
        rows = rows.index_select(1, self.positions[name])
        for column, codes in enumerate(self._codes) if name == "categories" else ():
            rows[:, column] = codes[rows[:, column]]
        return rows


def _positions(own: list[str], wanted: list[str], kind: str, advice: str) -> list[int]:
    """Letter case and padding count only where they tell two columns apart."""
    folded = {name.strip().casefold(): position for position, name in enumerate(own)}
    is_clear = len(folded) == len(set(own)) and len({name.strip().casefold() for name in wanted}) == len(set(wanted))
    exact = {name: position for position, name in enumerate(own)}
    found = [exact.get(name, folded.get(name.strip().casefold(), -1) if is_clear else -1) for name in wanted]
    if missing := [name for name, position in zip(wanted, found, strict=True) if position < 0]:
        raise ValueError(
            f"The model was trained on the {kind} column{'s' * (len(missing) > 1)} {_listed(missing)}, which this "
            f"graph lacks. It has {_listed(own) or 'none'}. Convert a table that has each under that name. {advice}"
        )
    return found


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:12])) + (f" and {len(names) - 12:,} more" if len(names) > 12 else "")
