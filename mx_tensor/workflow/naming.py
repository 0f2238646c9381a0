"""Patterns that ask for embeddings, heads and routers, which quantize_ converts only by their exact names."""

from collections.abc import Collection
from fnmatch import fnmatchcase

from torch import nn

from ..common.messages import some_of
from .config import MXInferenceConfig
from .layers.holders import layers_of
from .patterns import Matcher, Patterns, pattern_for
from .selection import EMBEDDINGS_AND_HEADS, ROUTER, Candidate, select


def is_embedding_or_head(candidate: Candidate) -> bool:
    """And is skipped for no other reason."""
    return candidate.outcome in EMBEDDINGS_AND_HEADS


def check_patterns_match(model: nn.Module, patterns: list[str]) -> None:
    names = [layer.name for layer in layers_of(model)]
    matcher = Matcher(patterns, names)
    matched = {pattern for name in names for pattern in matcher.matching(name)}
    if unused := [pattern for pattern in patterns if pattern not in matched]:
        wider = f"*.{unused[0]}"
        if any(map(Matcher([wider], names).matching, names)):
            cure = f"a pattern starts at the model's root, so write {wider!r}"
        else:
            cure = f"the layers have names such as {', '.join(map(repr, names[:3]))}"
        raise ValueError(f"no layer matches {some_of(list(map(repr, unused)))}; {cure}")


def without_overruled(model: nn.Module, patterns: Patterns, first: Collection[str]) -> Patterns:
    """Without those whose layers are all taken on purpose by the `first`, so that quantize_ does not warn of each."""
    names = [layer.name for layer in layers_of(model)]
    matcher = Matcher(patterns, names)
    matches = [matcher.matching(name) for name in names]
    left = {*first, *(pattern for found in matches if found and found[0] not in first for pattern in found)}
    overruled = {pattern for found in matches for pattern in found} - left
    return {pattern: config for pattern, config in patterns.items() if pattern not in overruled}


def with_exact_names(model: nn.Module, patterns: Patterns) -> Patterns:
    """Spells out each such layer that a pattern's last step names, as that of `*.embed_tokens` does, but not `*`."""
    candidates = select(model, {"*": MXInferenceConfig()}, None)
    by_name_only = {
        layer.name for c in candidates if is_embedding_or_head(c) or c.outcome == ROUTER for layer in c.layers
    }
    names = [layer.name for candidate in candidates for layer in candidate.layers]
    matcher = Matcher(patterns, names)
    decides: dict[str, list[str]] = {pattern: [] for pattern in patterns}
    for name in names:
        for pattern in matcher.matching(name)[:1]:
            decides[pattern].append(name)
    spelled: Patterns = {}
    for pattern, config in patterns.items():
        last = pattern.rpartition(".")[2]
        its = (name for name in decides[pattern] if name in by_name_only and last.strip("*"))
        named = [name for name in its if fnmatchcase(name.rpartition(".")[2], last)]
        # One that is left with no layer would be warned of.
        rest = [] if named and len(named) == len(decides[pattern]) else [pattern]
        for each in [*map(pattern_for, named), *rest]:
            spelled.setdefault(each, config)
    return spelled
