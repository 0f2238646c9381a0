"""Attention over packed keys and values: by a kernel for a few queries, and otherwise a piece at a time."""
