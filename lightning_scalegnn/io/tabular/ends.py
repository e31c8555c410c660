"""Which two columns of a table of edges hold their ends, going by the columns' names."""

import re
from itertools import permutations, product

_SURE = {"source", "src", "target", "tgt", "dst", "dest", "destination"}  # in any column
_SOURCES = {"source", "src", "from", "start", "origin", "sender", "citing"}
_TARGETS = {"target", "tgt", "dst", "dest", "destination", "to", "end", "receiver", "cited"}
_PAIRS = {*product(_SOURCES, _TARGETS), ("head", "tail"), ("subject", "object"), ("row", "col")}
_PAIRS |= {("u", "v"), ("i", "j"), ("a", "b"), ("0", "1"), ("1", "2")}
_FILLERS = {"node", "vertex", "id", "idx", "index", "name"}
_OTHER_ROLES = {"edge", "weight", "time", "timestamp", "date", "rating", "score", "amount", "type", "relation"}
_ITEMS = {"item", "movie", "product", "book", "isbn", "asin", "song", "track", "artist", "business", "game"}


def words(name: str) -> list[str]:
    """`FromNodeId`, `from_nodeid` and `~from node id` have the same. Neo4j's id spaces are left out."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=_ID)\(.*\)$|.*:(?=(START|END)_ID)", " ", name).lower()
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(node|vertex|id)(?=id|\b|\d)", r" \1 ", name))


def _role(name: str) -> list[str]:
    return [word for word in words(name) if word not in _FILLERS]


def are_ends(first: str, second: str) -> bool:
    """Whether the names differ in just the word that tells a source from a target, as `from_user` and `to_user` do."""
    one, other = _role(first), _role(second)
    differing = [pair for pair in zip(one, other, strict=False) if pair[0] != pair[1]]
    return len(one) == len(other) and len(differing) == 1 and differing[0] in _PAIRS


def names_an_end(name: str) -> bool:
    role = _role(name)
    return len(role) == 1 and not name.isdigit() and any(role[0] in pair for pair in _PAIRS - {("a", "b")})


def are_of_two_types(first: str, second: str) -> bool:
    return _ITEMS.isdisjoint(words(first)) != _ITEMS.isdisjoint(words(second))


def find_ends(names: dict[int, str], source: int | None, target: int | None) -> list[int]:
    """Of the columns that are free, and those that are given. Empty if the names speak against the first ones."""
    plain = [column for column, name in names.items() if _OTHER_ROLES.isdisjoint(words(name))]
    if len(plain) > 2 and words(names[plain[0]]) == ["id"]:
        del plain[0]
    first = list(names)[: (source is None) + (target is None)]
    is_usual = len(plain) < len(first) or plain[: len(first)] == first
    roles = {column: " ".join(_role(name)) for column, name in names.items()}
    named = [column for column in names if column in first or roles[column] in _SURE]
    found_source = next((column for column in named if roles[column] in _SOURCES), None) if source is None else source
    found_target = next((column for column in named if roles[column] in _TARGETS), None) if target is None else target
    if found_source is not None and found_target is not None:
        return [found_source, found_target]
    for pair in [*permutations(plain[:64], 2), *permutations(first, 2)] if len(first) == 2 else ():
        # Right of two plain columns, `from` and `to` may be dates, and `f1` and `f2` features.
        is_likely = not is_usual or not set(first).isdisjoint(pair)
        if are_ends(names[pair[0]], names[pair[1]]) and (is_likely or _FILLERS.intersection(words(names[pair[0]]))):
            return list(pair) if is_likely else []
    # A lone `source` further right says where the row came from.
    source, target = (
        found_source if found_source in first else source,
        found_target if found_target in first else target,
    )
    rest = [column for column in first if column not in (source, target)]
    if (rest and not is_usual) or len(rest) < (source is None) + (target is None):
        return []
    return [rest.pop(0) if end is None else end for end in (source, target)]
