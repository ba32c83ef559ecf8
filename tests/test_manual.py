"""The manual's commands parse, and its links resolve. tests/e2e/test_manual_examples.py runs its examples."""

import re
import subprocess

import pytest

from tests.manual import CLI, PAGES, ROOT, find_code_blocks, find_commands


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_command_parses_and_every_link_leads_somewhere(page):
    for language, _, text in find_code_blocks(page):
        if language in ("sh", "bash"):
            assert subprocess.run(["bash", "-n"], input=text, text=True).returncode == 0
            assert all((ROOT / script).exists() for script in re.findall(r"scripts/\w+", text))
        for words in find_commands(text):
            command = CLI
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            command.make_context("simbridge", words)
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((\S+?)\)", page.read_text())):
        other = page.parent / target if target else page
        assert other.exists(), target
        titles = re.findall(r"^#+ (.*)", other.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles
        ]


def test_the_manual_lists_every_page_and_every_command():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])
    listing = (ROOT / "docs" / "commands.md").read_text()
    assert all(f"`{name}`" in listing for name in [*CLI.commands, *CLI.commands["calibrate"].commands])
