"""The table of layouts. Each is one file here, which ends in its record."""

from . import compressed_tensors, gpt_oss, native
from .layout import Layout

NATIVE = native.LAYOUT
LAYOUTS = [
    NATIVE,
    compressed_tensors.LAYOUT,
    gpt_oss.LAYOUT,
]


def layout_named(name: str) -> Layout:
    by_name = {layout.name: layout for layout in LAYOUTS}
    if name not in by_name:
        raise ValueError(f"unknown layout {name!r}; use one of {', '.join(by_name)}")
    return by_name[name]


def layout_of_method(quant_method: object) -> Layout | None:
    return next((layout for layout in LAYOUTS if layout.quant_method == quant_method), None)
