"""The marching cubes case table. It is derived so that neighboring cubes agree and meshes are watertight."""

from functools import cache
from itertools import product

import numpy as np

CASE_WIDTH = 16  # The value must match csrc/common/meshing.h.


def _list_faces() -> list[list[int]]:
    """Return the corners of each face of the cube, counterclockwise as seen from outside."""
    faces = []
    for axis, side in product(range(3), range(2)):
        first, second = 1 << (axis + 1) % 3, 1 << (axis + 2) % 3
        ring = [side << axis | offset for offset in (0, first, first | second, second)]
        faces.append(ring if side else ring[::-1])
    return faces


def _list_edges(face: list[int]) -> list[int]:
    """Return a face's edges in the order of its corners. An edge's id is 3 * its lower corner + its axis."""
    return [3 * min(a, b) + (a ^ b).bit_length() - 1 for a, b in zip(face, face[1:] + face[:1], strict=True)]


def _trace_loops(case: int) -> list[list[int]]:
    """Return the isosurface's polygons in a cube as cycles of edge ids. `case` marks inside corners."""
    following = {}
    for face in _list_faces():
        inside, edges = [case >> corner & 1 for corner in face] * 2, _list_edges(face) * 2
        for entry in (k for k in range(4) if not inside[k] and inside[k + 1]):
            following[edges[entry]] = edges[inside.index(0, entry + 1) - 1]
    loops = []
    while following:
        loop = [min(following)]
        while (edge := following.pop(loop[-1])) != loop[0]:
            loop.append(edge)
        loops.append(loop)
    return loops


def _triangulate_loop(loop: list[int]) -> list[int]:
    """Fan-triangulate a cycle of edge ids. No diagonal may lie in a cube face, which a neighbor shares."""
    faces = [set(_list_edges(face)) for face in _list_faces()]
    turns = (loop[k:] + loop[:k] for k in range(len(loop)))
    ring = next(r for r in turns if not any({r[0], edge} <= face for edge in r[2:-1] for face in faces))
    return [edge for k in range(1, len(ring) - 1) for edge in (ring[0], ring[k], ring[k + 1])]


@cache
def make_case_table() -> np.ndarray:
    """Return a row for each bit mask of inside corners: the number of triangles, and then their edges."""
    table = np.zeros((256, CASE_WIDTH), np.int32)
    for case in range(256):
        edges = [edge for loop in _trace_loops(case) for edge in _triangulate_loop(loop)]
        table[case, : 1 + len(edges)] = [len(edges) // 3, *edges]
    return table
