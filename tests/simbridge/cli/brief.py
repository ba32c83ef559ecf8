"""The command with an extra quality preset, `brief`. Workers import this script, so they have it too.

With `--serve` it is a fork server, which imports the slow modules once for all commands.
"""

import atexit
import gc
import json
import os
import signal
import sys
from dataclasses import replace
from importlib import import_module

from reconstruct.splats.presets import QUALITY_PRESETS

QUALITY_PRESETS["brief"] = replace(QUALITY_PRESETS["draft"], steps=40, max_splats=8000, longest_side=160)

PRELOADED_MODULES = (
    "torch",
    "transformers.models.dinov2.modeling_dinov2",
    "trimesh",
    "scipy.stats",
    "matplotlib.figure",
    "openpyxl",
    "reconstruct.building.build",
    "simbridge.cli.main",
    "simbridge.evaluation.evaluate",
    "simbridge.building.finisher",
)


def run_command():
    from simbridge.cli.main import main

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it as ignored.
    main()


def serve():
    """Run each request on standard input in a forked child, and print the child's exit status."""
    for name in PRELOADED_MODULES:
        import_module(name)
    gc.freeze()  # A collection in a child would touch, and so copy, every page of these modules.
    for request in map(json.loads, sys.stdin):
        if not (child := os.fork()):
            run_request(request)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


def run_request(request):
    """Run a command and its exit handlers. Then exit without unloading the modules, which is slow."""
    os.chdir(request["cwd"])
    for number, path in enumerate([os.devnull, request["stdout"], request["stderr"]]):
        os.dup2(os.open(path, os.O_RDWR), number)
    sys.argv[1:] = request["arguments"]
    try:
        run_command()
    except SystemExit as stop:
        status = stop.code or 0
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    del sys.path[0]
    if sys.argv[1:] == ["--serve"]:
        serve()
    else:
        run_command()
