"""The latest collectives of this process, from which ranks that wait for each other can be told from slow ones."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from lightning_scalegnn.utils.callsite import Callsite

DEFAULT_GROUP = "default"
USERS_GROUP = "your own group"  # the name of its stream
_WINDOW = 512


class Stream(NamedTuple):
    """A sequence of collectives, which all members of a process group number alike."""

    group: str  # torch's name for it
    name: str


class Event(NamedTuple):
    stream: Stream
    number: int  # of the collective in its stream, from 1
    what: str  # empty for a wait
    site: Callsite | None = None
    is_tagged: bool = False  # whether only a call from the same line matches it

    def __str__(self) -> str:
        return f"the {self.what} over '{self.stream.name}' at {self.site}"

    def matches(self, other: "Event") -> bool:
        if (self.what, self.is_tagged) != (other.what, other.is_tagged):
            return False
        assert self.site is not None and other.site is not None
        return not self.is_tagged or self.site.portable == other.site.portable


@dataclass
class Journal:
    """Only the training thread writes it. A background thread's collectives have no place in its order."""

    groups: list[str] = field(default_factory=list)  # this package's process groups that the rank is a member of
    counts: Counter[Stream] = field(default_factory=Counter)
    events: deque[Event] = field(default_factory=lambda: deque(maxlen=_WINDOW))
    is_waiting: bool = False
    verdict: str | None = None  # once the ranks are known to be out of step

    def enter(self, stream: Stream, what: str, site: Callsite, is_tagged: bool = False) -> None:
        self.counts[stream] += 1
        self.events.append(Event(stream, self.counts[stream], what, site, is_tagged))

    def wait_for(self, stream: Stream) -> None:
        self.events.append(Event(stream, self.counts[stream], ""))

    def clear(self) -> None:
        """For new process groups."""
        self.groups.clear()
        self.counts.clear()
        self.events.clear()
        self.verdict = None

    def as_lists(self, other_groups: Sequence[str] = ()) -> list[list]:
        """For JSON. Each copy is one call, which the training thread cannot interrupt.

        Args:
            other_groups: Any more that the rank is a member of.
        """
        return [[*self.groups, *other_groups], list(self.counts.items()), list(self.events)]

    @classmethod
    def from_lists(cls, groups: list[str], counts: list[list], events: list[list]) -> "Journal":
        journal = cls(groups, Counter({Stream(*stream): count for stream, count in counts}))
        for stream, number, what, site, is_tagged in events:
            journal.events.append(Event(Stream(*stream), number, what, site and Callsite(*site), is_tagged))
            journal.counts[Stream(*stream)] = max(number, journal.counts[Stream(*stream)])  # It may be newer.
        return journal


JOURNAL = Journal()


def disorder(journals: dict[int, Journal]) -> list[tuple[int, Event]]:
    """The calls in which ranks went different ways, if any. No clock has a say, so journals may be old or missing."""
    return _different_calls(journals) or _circular_wait(journals)


def _different_calls(journals: dict[int, Journal]) -> list[tuple[int, Event]]:
    first: dict[tuple[Stream, int], tuple[int, Event]] = {}
    for rank, journal in sorted(journals.items()):
        for event in journal.events:
            if event.what:
                other_rank, other = first.setdefault((event.stream, event.number), (rank, event))
                if not event.matches(other):
                    return [(other_rank, other), (rank, event)]
    return []


def _circular_wait(journals: dict[int, Journal]) -> list[tuple[int, Event]]:
    """A collective ends after all members have entered it, and before any gets past its wait. Look for a cycle."""
    earlier: defaultdict[tuple, list[tuple]] = defaultdict(list)  # of a rank's event, or of a collective's end
    entries: dict[tuple[Stream, int], tuple[int, Event]] = {}
    for rank, journal in journals.items():
        for place, event in enumerate(journal.events):
            collective = event.stream, event.number
            earlier[rank, place + 1].append((rank, place))
            if event.what:
                earlier[collective].append((rank, place))
                entries.setdefault(collective, (rank, event))
            else:
                earlier[rank, place].append(collective)
    for rank, journal in journals.items():
        groups = {DEFAULT_GROUP, *journal.groups}
        for stream, number in entries:
            if stream.group in groups and journal.counts[stream] < number:
                earlier[stream, number].append((rank, len(journal.events)))
    try:
        TopologicalSorter(earlier).prepare()
    except CycleError as error:
        return sorted({entries[node] for node in error.args[1] if node in entries})
    return []
