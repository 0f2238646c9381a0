"""MXTensor and its operations."""

from . import ops  # noqa: F401
