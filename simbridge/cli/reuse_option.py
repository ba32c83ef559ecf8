"""The option that lets a command reuse episodes whose policy or task it cannot verify."""

from typing import Annotated

import typer

AssumeUnchanged = Annotated[
    bool,
    typer.Option(
        "--assume-unchanged",
        help="Also reuse kept episodes of servers and Python code, whose weights cannot be checked.",
    ),
]
