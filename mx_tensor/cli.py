"""The command line."""

import argparse
from collections.abc import Sequence

from . import __version__
from .workflow.info import describe_machine


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m mx_tensor", description="OCP Microscaling (MX) formats for PyTorch."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show versions, the devices, and the route that each format takes there")
    parser.parse_args(arguments)
    print(describe_machine(__version__))
