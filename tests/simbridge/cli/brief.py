"""The command with one more quality. It is a file so that workers, which import it, have that too.

With `--serve` it first loads the libraries, which is slow, and then forks for each request.
"""

import json
import os
import signal
import sys
from dataclasses import replace
from importlib import import_module

from reconstruct.splats.presets import QUALITY_PRESETS

QUALITY_PRESETS["brief"] = replace(QUALITY_PRESETS["draft"], steps=40, max_splats=8000, longest_side=160)

LIBRARIES = "torch cv2 trimesh scipy.stats scipy.spatial.transform matplotlib.figure gymnasium pydantic typer"


def serve():
    """It returns only in a child, which then goes on as the command."""
    for name in LIBRARIES.split():
        import_module(name)
    for request in map(json.loads, sys.stdin):
        if not (child := os.fork()):
            os.chdir(request["cwd"])
            for number, path in enumerate([os.devnull, request["stdout"], request["stderr"]]):
                os.dup2(os.open(path, os.O_RDWR), number)
            sys.argv[1:] = request["arguments"]
            return
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


if __name__ == "__main__":
    del sys.path[0]
    if sys.argv[1:] == ["--serve"]:
        serve()

    from simbridge.cli.main import main

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it as ignored.
    main()
