"""Packed weights on disk: a file for each layout, and what they share."""
