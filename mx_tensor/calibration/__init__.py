"""Rounding weights with regard to the inputs that they meet."""
