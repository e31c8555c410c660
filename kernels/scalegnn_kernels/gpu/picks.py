"""The card picks: which shape of a kernel, or else torch's own form, is fastest for a kind of work.

Each process finds that by itself, and keeps it on disk for the next. Nothing here communicates.
"""

import contextlib
import functools
import hashlib
import json
import math
import os
import re
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

# Less work than this takes a card a few microseconds in any shape, and is not worth compiling others for.
LEAST_ELEMENTS = 2**20
# On more work than this, torch's form may take minutes, or many times the kernel's memory. So it first runs heats.
_FIRST_HEAT = 2**22
_GROWTH = 4  # from one heat to the next
_LEAST_ROUNDS = 2
_MOST_ROUNDS = 6
_SECONDS_FOR_A_FORM = 0.1  # after which it gets no further round
_NOISE = 0.03  # A form must gain this share to replace the first.

Clock = Callable[[Callable[[], Any]], float]  # the seconds that a call takes, on the current device


class Card(NamedTuple):
    """What is needed of a type of device to time work on it."""

    name: Callable[[torch.device], str]
    clock: Clock


class CallSizes(NamedTuple):
    """The sizes of one call."""

    dtype: torch.dtype
    width: int
    rows: int
    entries: int | None = None  # of a sparse matrix

    @property
    def elements(self) -> int:
        return self.width * max(self.rows, self.entries or 0)

    def kind(self) -> str:
        """The same for calls that share a pick."""
        kind = f"{str(self.dtype).removeprefix('torch.')}, width {self.width}"
        if self.entries is not None:
            kind += f", mean degree under {2 ** _next_exponent(self.entries // self.rows, 2)}"
        return f"{kind}, under 2^{_next_exponent(self.elements, 4)} elements"

    def heats(self) -> list[float]:
        """The shares of this call for the heats of `pick`, ascending."""
        shares = [1.0]
        while shares[0] * self.elements > _FIRST_HEAT:
            shares.insert(0, shares[0] / _GROWTH)
        return shares[:-1]


class Pick(NamedTuple):
    """The outcome of one race, as it is stored."""

    operation: str
    kind: str
    best: str
    seconds: dict[str, float]  # of each form that worked


def _seconds_on_cuda(call: Callable[[], Any]) -> float:
    """By the host's clock, since a form that takes longer to launch is slower too."""
    stream = torch.cuda.current_stream()
    stream.synchronize()
    start = time.perf_counter()
    call()
    stream.synchronize()
    return time.perf_counter() - start


# By type of device. Any other runs each kernel's first shape.
CARDS = {"cuda": Card(torch.cuda.get_device_name, _seconds_on_cuda)}


def is_timed(device: torch.device, work: CallSizes) -> bool:
    """Whether the card picks. Otherwise the first shape runs, which gives the same bits in every run."""
    return device.type in CARDS and work.elements >= LEAST_ELEMENTS and not torch.are_deterministic_algorithms_enabled()


def pick(
    operation: str,
    kind: str,
    variant: str,
    device: torch.device,
    forms: Mapping[str, Callable[[], Any]],
    heats: Mapping[str, Iterable[Callable[[], Any]]],
) -> str:
    """The name of the fastest form, from the disk or else from a race.

    Args:
        variant: What else selects the compiled code.
        forms: Each does the work once. The first must not fail; any other that does is left out.
        heats: For some forms, ever larger parts of that work. If the first form does all of it in less time than one
            of them takes, that form is left out too.
    """
    digest = hashlib.sha256(f"{kind} {variant}".encode()).hexdigest()[:16]
    path = folder(device) / f"{operation}-{digest}.json"
    found = _read(path)
    if found is None or found.best not in forms:
        clock = CARDS[device.type].clock
        first = next(iter(forms.values()))
        starters = {name: form for name, form in forms.items() if _passes(heats.get(name, ()), first, clock)}
        seconds = _race(starters, clock)
        found = Pick(operation, kind, _fastest(seconds), seconds)
        _write(path, found)
    return found.best


def stored(device: torch.device) -> list[Pick]:
    """What this kind of card has picked."""
    found = (_read(path) for path in folder(device).glob("*.json"))
    return sorted((each for each in found if each is not None), key=lambda each: (each.operation, each.kind))


def folder(device: torch.device) -> Path:
    """Another card, another torch or other kernels pick anew."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    card = re.sub(r"\W+", "-", CARDS[device.type].name(device))
    return Path(cache, "scalegnn", "picks", f"{card}-torch-{torch.__version__}-{_source_digest()}")


def _passes(heats: Iterable[Callable[[], Any]], first: Callable[[], Any], clock: Clock) -> bool:
    """Each is timed again if it is too slow, since a first call may have had to load its code."""
    limit = None
    for heat in heats:
        if limit is None:
            limit = min(clock(first) for _ in range(_LEAST_ROUNDS))
        try:
            if all(clock(heat) > limit for _ in range(_LEAST_ROUNDS)):
                return False
        except Exception:  # as in the race
            return False
    return True


def _race(forms: Mapping[str, Callable[[], Any]], clock: Clock) -> dict[str, float]:
    """Each form's best time. They take turns, since a card speeds up as it works and other streams come and go."""
    first = next(iter(forms))
    times: dict[str, list[float]] = {name: [] for name in forms}
    for turn in range(_MOST_ROUNDS):
        for name in list(times):
            if turn >= _LEAST_ROUNDS and sum(times[name][1:]) > _SECONDS_FOR_A_FORM:
                continue
            try:
                times[name].append(clock(forms[name]))
            except Exception:  # It does not compile, is wrong, or needs more memory than is left.
                if name == first:
                    raise
                del times[name]
    return {name: min(each) for name, each in times.items()}


def _fastest(seconds: Mapping[str, float]) -> str:
    first = next(iter(seconds))
    best = min(seconds, key=seconds.__getitem__)
    return best if seconds[best] < (1 - _NOISE) * seconds[first] else first


def _read(path: Path) -> Pick | None:
    try:
        found = Pick(**json.loads(path.read_bytes()))
        return found if found.best in found.seconds else None
    except (OSError, ValueError, TypeError):
        return None


def _write(path: Path, found: Pick) -> None:
    """Whole or not at all, since ranks share the folder. If it is not writable, the next process times again."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_text(json.dumps(found._asdict(), indent=1))
        draft.replace(path)


def _next_exponent(value: int, step: int) -> int:
    """The least positive multiple of `step` for which `value < 2**exponent`."""
    return step * max(1, math.ceil(value.bit_length() / step))


@functools.cache
def _source_digest() -> str:
    package = Path(__file__).parent.parent
    sources = sorted([*package.glob("*/gpu.py"), *package.glob("gpu/*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:8]
