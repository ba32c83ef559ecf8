"""Run CoACD's convex decomposition in a child process, since it can crash or hang. This file is the child."""

import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np

from reconstruct.scene.triangles import Triangles

COMMAND = (sys.executable, "-m", __name__)
TIME_LIMIT_S = 180.0  # A mug takes about 10 s.

# CoACD's search is cut to a fraction of its default, which takes 15 s for a mug.
SEARCH_OPTIONS = {"mcts_nodes": 8, "mcts_iterations": 30, "mcts_max_depth": 2, "resolution": 1000}


def run_coacd_process(mesh: Triangles, threshold: float, closed: bool = True) -> list[np.ndarray] | None:
    """Return the vertices of each convex piece, or None if CoACD failed. `threshold` limits concavity."""
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "mesh.npz"), Path(folder, "pieces.npz")
        np.savez(source, vertices=mesh.vertices, faces=mesh.faces, closed=closed, threshold=threshold)
        read_end, write_end = os.pipe()
        try:
            command = [*COMMAND, str(source), str(result)]
            subprocess.run(command, stdin=read_end, check=True, capture_output=True, timeout=TIME_LIMIT_S)
            with np.load(result) as pieces:
                return list(pieces.values()) or None
        except (subprocess.SubprocessError, OSError):
            return None
        finally:
            os.close(read_end)
            os.close(write_end)


def _exit_with_parent() -> None:
    """Exit when standard input closes, which happens when the parent process dies."""
    os.read(0, 1)
    os._exit(1)


def _main(source: str, result: str) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    import coacd

    with np.load(source) as stored:
        mesh = coacd.Mesh(stored["vertices"], stored["faces"])
        threshold = float(stored["threshold"])
        remeshing = "off" if stored["closed"] else "on"  # Remeshing thickens thin walls.
    pieces = coacd.run_coacd(mesh, threshold, preprocess_mode=remeshing, seed=0, **SEARCH_OPTIONS)
    np.savez(result, *(corners for corners, _ in pieces))


if __name__ == "__main__":
    _main(*sys.argv[1:])
