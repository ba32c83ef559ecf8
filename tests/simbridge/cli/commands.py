"""Run the `simbridge` command in a process of its own, with one more quality, `brief`."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile

COMMAND = [sys.executable, Path(__file__).with_name("brief.py")]

# With no GPU in sight, `--device` means the same on every machine.
ENVIRONMENT = os.environ | {"CUDA_VISIBLE_DEVICES": ""}


def start(*arguments, cwd=None):
    line = [*COMMAND, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(line, cwd=cwd, env=ENVIRONMENT, text=True, **pipes)


@cache
def server():
    """It ends with this process, which holds its input open."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([*COMMAND, "--serve"], env=ENVIRONMENT, text=True, **pipes)


def run(*arguments, cwd=None):
    with NamedTemporaryFile("r") as stdout, NamedTemporaryFile("r") as stderr:
        request = {
            "arguments": arguments,
            "cwd": cwd or Path.cwd(),
            "stdout": stdout.name,
            "stderr": stderr.name,
        }
        print(json.dumps(request, default=str), file=server().stdin, flush=True)
        status = int(server().stdout.readline())
        return subprocess.CompletedProcess(arguments, status, stdout.read(), stderr.read())


def refusal(folder, *arguments):
    """The message of a command that must refuse, before any work, and leave `folder` as it was."""
    before = sorted(folder.rglob("*"))
    result = run(*arguments, cwd=folder)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    (message,) = result.stderr.splitlines()
    assert message.startswith("error: ") and len(message.replace(str(folder), "")) < 300
    assert sorted(folder.rglob("*")) == before
    return message
