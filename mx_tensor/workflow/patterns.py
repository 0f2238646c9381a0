"""Which config each layer gets."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import translate

from ..torch_internals import COMPILED_CHILD
from .config import Config

Configs = Config | Mapping[str, Config | None]
Patterns = dict[str, Config | None]

_EXAMPLE = 'MXInferenceConfig(weight="mxfp4")'


def as_patterns(config: Configs) -> Patterns:
    if isinstance(config, Config):
        return {"*": config}
    if not isinstance(config, Mapping) or not config:
        raise TypeError(
            f"config must be a config such as {_EXAMPLE}, or a dict of them by name pattern, not {config!r}"
        )
    for pattern, value in config.items():
        if not isinstance(pattern, str):
            raise TypeError(f'the keys of config are name patterns, such as "*.mlp.*", not {pattern!r}')
        if value is not None and not isinstance(value, Config):
            raise TypeError(f"the value for {pattern!r} must be a config such as {_EXAMPLE}, or None, not {value!r}")
    return dict(config)


def pattern_for(name: str) -> str:
    """The pattern for this name and no other, even if it holds `*`, `?` or `[`."""
    return re.sub(r"[*?[]", r"[\g<0>]", name)


class Matcher:
    """Which patterns cover a layer or a module above it, without trying every pattern on every layer.

    A pattern that is the very name of one of them, or its `pattern_for`, means that one alone. Only "*" is always all.
    """

    def __init__(self, patterns: Iterable[str], names: Iterable[str]) -> None:
        known = {prefix for name in names for prefix in _prefixes(name)}
        texts = {name: name for name in known if name != "*"} | {pattern_for(name): name for name in known}
        steps = Counter(step for name in known for step in name.split("."))
        self.rank = {pattern: rank for rank, pattern in enumerate(patterns)}
        self._by_name: dict[str, list[str]] = defaultdict(list)
        self._by_step: dict[str | None, list[tuple[str, re.Pattern[str]]]] = defaultdict(list)
        for pattern in self.rank:
            if (written := _as_written(pattern)) in texts:
                self._by_name[texts[written]].append(pattern)
                continue
            # A step without wildcards must be a step of the name, so the rarest one rules most names out.
            plain = [step for step in re.sub(r"\[.*\]", "*", written, flags=re.S).split(".") if not {*"*?"} & {*step}]
            rarest = min(plain, key=steps.__getitem__, default=None)
            self._by_step[rarest].append((pattern, re.compile(translate(written))))

    def is_exact(self, pattern: str, name: str) -> bool:
        return pattern in self._by_name.get(_as_written(name), ())

    def matching(self, name: str) -> list[str]:
        """In the patterns' order."""
        prefixes = _prefixes(name)
        found = {pattern for prefix in prefixes for pattern in self._by_name.get(prefix, ())}
        for step in {None, *prefixes[0].split(".")}:
            found.update(pattern for pattern, regex in self._by_step.get(step, ()) if any(map(regex.match, prefixes)))
        return sorted(found, key=self.rank.__getitem__)


def _prefixes(name: str) -> list[str]:
    path = _as_written(name).split(".")
    return [".".join(path[:length]) for length in range(len(path), 0, -1)]


def _as_written(name: str) -> str:
    """Without the step that torch.compile adds."""
    return ".".join(step for step in name.split(".") if step != COMPILED_CHILD)
