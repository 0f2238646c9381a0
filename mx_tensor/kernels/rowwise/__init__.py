"""Folding block scales into fp8 with one scale for each row, which the tensor cores of Ada and Hopper take."""
