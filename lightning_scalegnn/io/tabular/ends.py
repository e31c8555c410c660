"""Which two columns of a table of edges hold their ends, going by the columns' names."""

import re
from collections.abc import Container
from itertools import combinations, product

_SURE = {"source", "src", "target", "tgt", "dst", "dest", "destination"}  # in any column
_SOURCES = {"source", "src", "from", "start", "origin", "orig", "sender", "citing"}
_TARGETS = {"target", "tgt", "dst", "dest", "destination", "to", "end", "receiver", "recipient", "cited"}
_UNDIRECTED = [{"head", "tail"}, {"subject", "object"}, {"row", "col"}, *map(set, ("uv", "ij", "ab", "01", "12"))]
_IDS, _NODES = {"id", "idx", "index", "key"}, {"node", "vertex"}
_TIMES = {"time", "timestamp", "date", "datetime", "year", "at", "since", "step"}
_OTHER_ROLES = {*_TIMES, "edge", "weight", "w", "rating", "score", "amount", "count", "distance", "type", "relation"}
_ITEMS = {"item", "movie", "product", "book", "isbn", "asin", "song", "track", "artist", "business", "game"}


def _words(name: str) -> list[str]:
    """`FromNodeId`, `from_nodeid` and `~from node id` have the same. Neo4j's types and id spaces are left out."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=_ID)\(.*\)$|.*:(?=(START|END)_ID)|:[a-z]+$", " ", name).lower()
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(node|vertex|id)(?=id|\b|\d)", r" \1 ", name))


def _role(name: str) -> str:
    return " ".join(word for word in _words(name) if word not in {*_IDS, *_NODES, "name"})


def pair_of(first: str, second: str) -> tuple[str, ...]:
    """The words that tell two ends apart, if the names differ in nothing else, as `from_user` and `to_user` do."""
    one, other = _words(first), _words(second)
    pair = tuple(word for words in zip(one, other, strict=False) if words[0] != words[1] for word in words)
    is_directed = not _SOURCES.isdisjoint(pair) and not _TARGETS.isdisjoint(pair)
    return pair if len(one) == len(other) and len(pair) == 2 and (is_directed or set(pair) in _UNDIRECTED) else ()


def names_an_end(name: str) -> bool:
    return _role(name) in _SOURCES.union(_TARGETS, *_UNDIRECTED) and not re.fullmatch(r"\W*(\d+|[abAB])", name)


def are_of_two_types(first: str, second: str) -> bool:
    return _ITEMS.isdisjoint(_words(first)) != _ITEMS.isdisjoint(_words(second))


def find_ends(names: dict[int, str], given: list[int | None], unlikely: Container[int]) -> list[int]:
    """Among the free columns, of which the `unlikely` ones hold no ids. Empty if the header leaves a doubt."""
    first, roles = list(names)[: given.count(None)], {column: _role(name) for column, name in names.items()}
    sources, targets = (
        [c for c, role in roles.items() if role in own and (c in first or role in _SURE)] if end is None else [end]
        for end, own in zip(given, (_SOURCES, _TARGETS), strict=True)
    )
    if sources and targets:
        return list(max(product(sources, targets), key=lambda ends: bool(pair_of(*(names.get(c, "") for c in ends)))))
    plain = [c for c, role in roles.items() if role.rpartition(" ")[2] not in _OTHER_ROLES and c not in unlikely]
    is_id = [not _IDS.isdisjoint(_words(names[column])) or roles[column] in _TARGETS for column in first]
    if is_id == [True, False] and not sources and (plain[:2] == first or not roles[first[0]]):  # a row's own id
        plain = [column for column in plain if column != first[0]]
    is_usual = set(plain) <= set(first) or plain[: len(first)] == first
    for ends in (pairs := [ends for ends in combinations(plain[:64], 2) if pair_of(*map(names.__getitem__, ends))]):
        words, are_first = pair_of(names[ends[0]], names[ends[1]]), list(ends) == first
        # Right of a plain column, `from` and `to` may be dates, and `f1` and `f2` features.
        is_clear = set(plain) & set(first) <= set(ends) or (ends[0] in first and len(words[0]) > 1)
        if len(first) == 2 and (are_first or (is_clear and len(pairs) == 1)):
            return list(ends[::-1] if words[0] in _TARGETS else ends)
        is_usual &= len(first) < 2 or (set(first).isdisjoint(ends) and _NODES.isdisjoint(_words(names[ends[0]])))
    # A lone `source` further right says where the row came from.
    found = [own[0] if own and own[0] in (*first, *given) else None for own in (sources, targets)]
    rest = [column for column in first if column not in found]
    return [rest.pop(0) if end is None else end for end in found] if is_usual and len(rest) == found.count(None) else []
