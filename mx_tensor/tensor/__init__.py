"""MXTensor and its operations."""

# Importing a family of operations registers its handlers.
from . import copies, fallback, gathers, memory, products, views, writes

__all__ = ["copies", "fallback", "gathers", "memory", "products", "views", "writes"]
