"""MXTensor and its operations."""

# Importing a family of operations registers its handlers.
from . import copies, fallback, products, views

__all__ = ["copies", "fallback", "products", "views"]
