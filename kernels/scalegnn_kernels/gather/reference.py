"""The gather in plain torch, which the kernel must agree with. It makes the host wait, and gather."""

from torch import Tensor


def gather_in_torch(ids: Tensor, first: int, places: Tensor | None, cached: Tensor | None, on_host: Tensor) -> Tensor:
    """The tables are matrices of integers, or of 16-bit floats, which come out as float32."""
    rows = ids.long() - first
    if places is None or cached is None:
        out = on_host[rows.to(on_host.device)].to(ids.device)
    else:
        found = places[rows].long()
        missing = (found < 0).nonzero()[:, 0]
        out = cached[found.clamp(min=0)]
        out[missing] = on_host[(-1 - found[missing]).to(on_host.device)].to(ids.device)
    return out.float() if out.is_floating_point() else out
