"""The private names of transformers' modules that calibration uses, without importing it."""

from typing import Any


def apply_gate(experts: Any, rows: Any) -> Any:
    return experts._apply_gate(rows)
