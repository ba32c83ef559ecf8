"""The command with one more quality. It is a file so that workers, which import it, have that too."""

import signal
import sys
from dataclasses import replace

from reconstruct.splats.recipes import RECIPES

RECIPES["brief"] = replace(RECIPES["draft"], steps=40, most_splats=8000, longest_side=160)

if __name__ == "__main__":
    from simbridge.cli.main import main

    del sys.path[0]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it as ignored.
    main()
