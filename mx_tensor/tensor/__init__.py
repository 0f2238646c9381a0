"""MXTensor and its operations."""

# Importing a family of operations registers its handlers.
from . import collectives, copies, fallback, gathers, memory, products, sharding, views, writes

__all__ = ["collectives", "copies", "fallback", "gathers", "memory", "products", "sharding", "views", "writes"]
