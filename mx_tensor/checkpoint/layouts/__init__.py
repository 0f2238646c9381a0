"""A file for each layout of packed weights on disk."""
