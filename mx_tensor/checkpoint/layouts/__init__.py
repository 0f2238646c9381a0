"""The table of layouts. Each is one file here, which ends in its record."""

from . import compressed_tensors, deepseek, gpt_oss, modelopt, native, quark, torchao
from .layout import Layout

NATIVE = native.LAYOUT
LAYOUTS = [
    NATIVE,
    compressed_tensors.LAYOUT,
    gpt_oss.LAYOUT,
    modelopt.LAYOUT,
    quark.LAYOUT,
    torchao.LAYOUT,
    deepseek.LAYOUT,
]
GGUF = "gguf"
"""A layout that is one file and is not safetensors, so it has no row in the table of layouts."""


def written_layouts() -> list[Layout]:
    return [layout for layout in LAYOUTS if layout.is_written]


def layout_named(name: str) -> Layout:
    """To write in. Callers have dealt with GGUF already."""
    by_name = {layout.name: layout for layout in written_layouts()}
    if name not in by_name:
        is_read = any(layout.name == name for layout in LAYOUTS)
        problem = f"the layout {name} is only read" if is_read else f"unknown layout {name!r}"
        raise ValueError(f"{problem}; use one of {', '.join([*by_name, GGUF])}")
    return by_name[name]


def layout_of_method(quant_method: object) -> Layout | None:
    return next((layout for layout in LAYOUTS if quant_method in (layout.quant_method, *layout.other_methods)), None)
