"""MXTensor and its operations."""

from . import ops, tracing  # noqa: F401
