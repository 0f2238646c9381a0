"""Packed weights on disk: `files` is the plumbing, `layouts` has a file for each layout, and the rest serves all."""
