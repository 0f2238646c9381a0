"""Attention of a few queries over keys and values that stay packed."""
