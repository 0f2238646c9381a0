"""The mix of formats with the least error that fits in so many bytes."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from ..layers.siblings import joined_by_engines
from ..patterns import pattern_for

ByLayer = Mapping[str, Mapping[str, float]]
"""By a layer's name, and then by format."""
T = TypeVar("T")
_TRIED_IN_EVERY_FORMAT = 2


class Group(NamedTuple):
    """Layers that get one format. The dicts are their sums, by format."""

    names: list[str]
    bytes: dict[str, float]
    effect: dict[str, float]

    def best_step(self, now: str, room: float) -> tuple[float, str, float] | None:
        """The gain for each byte, the format and the bytes, of the best change that fits."""
        steps = (
            (gain / max(cost, 1), fmt, cost)
            for fmt in self.bytes
            if (cost := self.bytes[fmt] - self.bytes[now]) <= room and (gain := self.effect[now] - self.effect[fmt]) > 0
        )
        return max(steps, default=None)


def with_one_format(shapes: Mapping[str, Sequence[int]]) -> list[list[str]]:
    """All the layers, in groups: those that engines join are together, and so are the stacks of one set of experts."""
    joined = {name: names[0] for names in joined_by_engines(f"{name}.weight" for name in shapes) for name in names}
    groups = defaultdict(list)
    for name, shape in shapes.items():
        key = (name.rpartition(".")[0],) if len(shape) == 3 else joined.get(f"{name}.weight", f"{name}.weight")
        groups[key].append(name)
    return list(groups.values())


def grouped(shapes: Mapping[str, Sequence[int]], sizes: ByLayer, effects: ByLayer | None = None) -> list[Group]:
    def summed(table: ByLayer, names: list[str]) -> dict[str, float]:
        return {fmt: sum(table[name][fmt] for name in names) for fmt in sizes[names[0]]}

    return [
        Group(names, summed(sizes, names), summed(effects, names) if effects else {})
        for names in with_one_format(shapes)
    ]


def least_bytes(groups: list[Group]) -> int:
    return int(sum(min(group.bytes.values()) for group in groups))


def best_mix(groups: list[Group], budget: float) -> dict[str, str]:
    """A format for each layer. The budget must be at least `least_bytes`.

    Widening whatever gains most for its bytes is short of the best by at most the one step that no longer fits. An
    embedding's or a head's can be a tenth of the model, so the largest groups are tried in every format.
    """
    by_size = sorted(groups, key=lambda group: -min(group.bytes.values()))
    large, rest = by_size[:_TRIED_IN_EVERY_FORMAT], by_size[_TRIED_IN_EVERY_FORMAT:]
    mixes, least = [], least_bytes(rest)
    for formats in itertools.product(*(group.bytes for group in large)):
        if (room := budget - least - sum(g.bytes[fmt] for g, fmt in zip(large, formats, strict=True))) >= 0:
            mixes.append(list(zip(by_size, [*formats, *_widened(rest, room)], strict=True)))
    best = min(mixes, key=lambda mix: sum(group.effect[fmt] for group, fmt in mix))
    return {name: fmt for group, fmt in best for name in group.names}


def _widened(groups: list[Group], room: float) -> list[str]:
    mix = [min(group.bytes, key=group.bytes.__getitem__) for group in groups]
    queue: list[tuple[float, int, str, float]] = []

    def offer(index: int) -> None:
        if step := groups[index].best_step(mix[index], room):
            heapq.heappush(queue, (-step[0], -index, *step[1:]))

    for index in range(len(mix)):
        offer(index)
    while queue:
        _, negated, fmt, cost = heapq.heappop(queue)
        if cost <= room:
            mix[-negated], room = fmt, room - cost
        offer(-negated)
    return mix


def by_patterns(by_name: Mapping[str, T]) -> dict[str, T]:
    """A name also covers what lies below it, and the first match counts."""
    return {pattern_for(name): by_name[name] for name in sorted(by_name, key=lambda name: -name.count("."))}
