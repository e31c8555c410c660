"""Which of a table's rows each rank wants of each other."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_scalegnn.comm import Group, even_bounds
from lightning_scalegnn.graph import slots_of
from lightning_scalegnn.utils.device import upload

_DENSE = 4  # Marking ids beats sorting them while the table has at most this many rows for each.


def distinct(ids: Tensor, num_rows: int) -> tuple[Tensor, Tensor]:
    """The ids, ascending and each once, and where each of `ids` is among them."""
    if num_rows > _DENSE * len(ids):
        return ids.unique(return_inverse=True)
    is_named = ids.new_zeros(num_rows, dtype=torch.bool).index_fill_(0, ids, True)
    return is_named.nonzero()[:, 0], (is_named.cumsum(0) - 1).index_select(0, ids)


@dataclass(frozen=True, eq=False)
class Request:
    """The rows arrive in the order of their slots.

    Attributes:
        ids: Ascending, and each once.
        places: Where each of them arrives.
        asked: How many rows come from each rank.
        served: How many go to each.
        rows: Which of this rank's those are.
    """

    num_rows: int
    ids: Tensor
    places: Tensor
    asked: list[int]
    served: list[int]
    rows: Tensor

    @classmethod
    def of(cls, ids: Tensor, num_rows: int, group: Group) -> "Request":
        """Collective."""
        slots, order = slots_of(ids, num_rows).sort()
        places = torch.empty_like(order).index_copy_(0, order, torch.arange(len(order), device=order.device))
        return cls(num_rows, ids, places, *group.ask(slots, even_bounds(num_rows, group.size)))

    @classmethod
    def of_slots(cls, slots: Tensor, ids: Tensor, num_rows: int, group: Group, asked: list[int]) -> "Request":
        """For ascending `slots`, of which each rank has `asked`. It cannot `find`, as the `ids` stay in that order."""
        places = torch.arange(len(slots), device=slots.device)
        return cls(num_rows, ids, places, *group.ask(slots, even_bounds(num_rows, group.size), asked))

    def to(self, device: torch.device) -> "Request":
        ids, places, rows = (upload(tensor, device) for tensor in (self.ids, self.places, self.rows))
        return Request(self.num_rows, ids, places, self.asked, self.served, rows)

    def find(self, ids: Tensor) -> Tensor | None:
        """Where these arrive, or `None` if any was not asked for."""
        if len(ids) > len(self.ids):
            return None
        found = torch.searchsorted(self.ids, ids).clamp_(max=max(len(self.ids) - 1, 0))
        return self.places[found] if torch.equal(self.ids[found], ids) else None
