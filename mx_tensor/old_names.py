"""Keeps alive the names that pickles hold, or that the docs have shown, in modules that have moved."""

import functools
import pkgutil
import sys
from types import ModuleType
from typing import Any

MOVED = {
    "checkpoint.packed": ("old_names", "Packed as Unused"),
    "integrations.adapters": ("training.mixins", "_MergesIntoPlainWeights as Mixin", "_TrainsPlainCopies as Mixin"),
    "integrations.experts": ("integrations.transformers.experts", "_Before"),
    "integrations.language": ("integrations.transformers.language", "Sample", "windows_of"),
    "integrations.quantizer": (
        "integrations.transformers.quantizer",
        *("MXQuantizationConfig", "PackedStateConfig as MXQuantizationConfig", "MXQuantizer", "_Pack"),
    ),
    "integrations.trainer": ("integrations.transformers.trainer", "PackedWeightsCallback"),
    "training.own_forward": (
        "training.custom_forward",
        *("OwnForward as CustomForward", "OwnTransposedForward as CustomTransposedForward"),
    ),
    "workflow.sensitivity_report": ("workflow.sensitivity.report", "LayerSensitivity", "SensitivityReport"),
    "workflow.text": ("common.text", "Text", "read_text"),
}
"""For each old module, the new one and the names that it had. "Old as New" was renamed too."""


class Unused:
    """For a record that a pickle holds and nothing reads."""

    def __init__(self, *_: object) -> None: ...


def keep_alive() -> None:
    """Nothing is imported until a name is asked for, since some need transformers."""
    for old in MOVED:
        module = sys.modules.setdefault(f"{__package__}.{old}", ModuleType(f"{__package__}.{old}"))
        vars(module)["__getattr__"] = functools.partial(_find, old)
        parent, _, name = module.__name__.rpartition(".")
        setattr(sys.modules[parent], name, module)


def _find(old: str, name: str) -> Any:
    new, *entries = MOVED[old]
    for names in (entry.split(" as ") for entry in entries):
        if names[0] == name:
            return pkgutil.resolve_name(f"{__package__}.{new}:{names[-1]}")
    raise AttributeError(f"{__package__}.{old} has moved, and {name!r} is not among its public names")
