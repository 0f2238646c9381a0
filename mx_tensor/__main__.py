"""Lets `python -m mx_tensor` run the command line."""

from .cli import main

main()
