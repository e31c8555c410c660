"""Finds the integers that float32 cannot hold, such as ids and time stamps."""

import numpy as np

_EXACT = 2**24


def rounding_notice(values: np.ndarray) -> str | None:
    """What float32 makes of the first such integer, as the end of a sentence."""
    if values.dtype.kind not in "iuf" or values.dtype.itemsize <= (4 if values.dtype.kind == "f" else 2):
        return None
    large = values[(values > _EXACT) | (values < -_EXACT)]
    large = large[np.abs(large) < 2.0**64]  # Any larger float is whole, and was never an integer.
    with np.errstate(invalid="ignore"):
        changed = large[(large % 1 == 0) & (large.astype(np.float32).astype(large.dtype) != large)]
    if len(changed) == 0:
        return None
    return f"has integers that float32 cannot hold: {int(changed[0])} becomes {int(np.float32(changed[0]))}"
