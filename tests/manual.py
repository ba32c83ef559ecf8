"""Find the manual's pages, and the code blocks and commands in them."""

import re
import shlex
from pathlib import Path

import typer

from simbridge.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CLI = typer.main.get_command(app)


def find_code_blocks(page):
    """Return (language, file name, text) for each block. The name is empty unless the block shows a file."""
    return re.findall(r"^```(\w+) ?(\S*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def find_commands(text):
    """Return the arguments of each `simbridge` command in a block."""
    lines = (shlex.split(line, comments=True) for line in text.replace("\\\n", " ").splitlines())
    return [words[1:] for words in lines if words[:1] == ["simbridge"]]
