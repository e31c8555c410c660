"""Sizes as people write them."""

import re

_PREFIXES = "KMGT"


def parse_bytes(name: str, text: str, may_be_zero: bool = False) -> float:
    """Such as `8GiB`, `500 MB`, `1e9` or `inf`. `name` is where the text came from."""
    match = re.fullmatch(rf"\s*(inf|[\d.]+(?:e\d+)?)\s*(?:([{_PREFIXES}])(i)?)?B?\s*", text, re.IGNORECASE)
    is_number = match is not None and re.fullmatch(r"inf|\d*\.?\d+(e\d+)?", match[1], re.IGNORECASE)
    if match is None or not is_number or not (may_be_zero or float(match[1])):
        size = "a size" if may_be_zero else "a size above zero"
        raise ValueError(f"{name} is {text!r}, but must be {size}, such as 8GiB or 500MB.")
    power = _PREFIXES.index(match[2].upper()) + 1 if match[2] else 0
    return float(match[1]) * (1024 if match[3] else 1000) ** power


def format_bytes(count: float) -> str:
    for prefix in ("", "k", "M", "G"):
        if count < 999.5:
            return f"{count:.3g} {prefix}B"
        count /= 1000
    return f"{count:,.1f} TB"


def format_budget(count: float) -> str:
    """Rounded down, as `parse_bytes` reads it."""
    power = max((power for power in range(1, len(_PREFIXES) + 1) if count >= 10 * 1024**power), default=0)
    return f"{int(count / 1024**power)}{_PREFIXES[power - 1] + 'i' if power else ''}B"


def format_seconds(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{1000 * seconds:.1f} ms"
