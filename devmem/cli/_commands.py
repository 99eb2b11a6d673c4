"""What the subcommands have in common."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any


def add_command(
    commands: Any, name: str, summary: str, run: Callable[[Namespace], int | None]
) -> ArgumentParser:
    """`summary` is a phrase for the list of commands. `run` may give an exit status."""
    sentence = f"{summary[0].upper()}{summary[1:]}."
    parser: ArgumentParser = commands.add_parser(name, help=summary, description=sentence)
    parser.set_defaults(run=run)
    return parser
