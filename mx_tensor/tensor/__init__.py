"""MXTensor and its operations."""

# Importing a family of operations registers its handlers.
from . import collectives, copies, fallback, gathers, memory, products, sharding, tracing, views, writes  # noqa: F401
