"""Which config each layer gets."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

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


def is_exact(pattern: str, name: str) -> bool:
    return _as_written(pattern) == _as_written(name)


def matches(pattern: str, name: str) -> bool:
    """Whether `pattern` covers the layer `name` or a module above it."""
    pattern, path = _as_written(pattern), _as_written(name).split(".")
    prefixes = (".".join(path[:length]) for length in range(len(path), 0, -1))
    return any(prefix == pattern or fnmatchcase(prefix, pattern) for prefix in prefixes)


def _as_written(name: str) -> str:
    """Without the step that torch.compile adds."""
    return ".".join(step for step in name.split(".") if step != "_orig_mod")
