"""Find the supports that objects rest on, such as tables and shelves, and fit their outlines.

A support starts as the smallest rectangle around its points. The depth frames then carve a 2D occupancy grid
in its plane. The result is the simplest shape that fits the grid: a box, a disc or a polygon. Tables with a
gap between them that the cameras saw through become separate supports.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import shapely
from scipy import ndimage
from scipy.optimize import least_squares

from reconstruct.core.transforms import invert, make_pose, rotation_about_z, transform_points
from reconstruct.fusion.footprints import convex_hull_2d, distance_outside_hull, enclosing_rectangle
from reconstruct.fusion.meshes import label_components
from reconstruct.fusion.scene_surface import MIN_VERTICES, SceneSurface, group_by_label
from reconstruct.scans.depth import PosedDepth, measure_depth_gaps, project_normalized
from reconstruct.scene.manifest import PhysicalValue, Support, Workspace

DEFAULT_SUPPORT_FRICTION = 0.8

MAX_CELLS_ALONG = 300
MIN_CELL_M = 0.002
BORDER_CELLS = 4
MAX_CARVING_VIEWS = 40

# A ray hits the support if it ends in a band around the plane: a multiple of the depth noise, or a share of
# the range. It passes through if it ends several bands lower. Anything in between may be sensor bias.
MAX_HIT_TOLERANCES = 2.0
MAX_HIT_RANGE_SHARE = 0.015
MIN_PASS_HIT_BANDS = 3.0
# A blank is a pixel without depth. A floor that is out of range is blank in most views, whereas glare moves.
MIN_BLANK_SHARE = 0.7  # The share of the views of a cell in which it must be blank.
MAX_SUPPORT_BLANK_SHARE = 0.2  # If more of the support itself is blank, blanks are ignored.
MAX_BLANK_RANGE_M = 2.0  # Farther away, the support itself may be out of range.
MIN_BLANK_VIEWS = 3
MIN_BLANK_BASELINE = 0.5  # The distance between the cameras, as a share of their height.

MIN_EDGE_ERROR_M = 0.004  # An outline is not followed more closely than this, or than the depth noise.
# An outline is a rectangle if it stays within this many edge errors of one, or this share of its length.
BOX_EDGE_ERRORS = 2.0
BOX_EDGE_SHARE = 0.02
MAX_BEVEL_EDGE_ERRORS = 4.0  # A shorter bevel of an inner corner comes from blur.
MIN_HOLE_WIDTH_M = 0.06
MIN_ISLAND_SHARE = 0.02  # A separate part with a smaller share of the points must carry an object.
MIN_DISC_ARC_RAD = np.radians(120)
DISC_CORNERS = 48
MAX_INNER_CORNERS = 8  # Each inner corner costs physics one more convex piece.

MAIN_THICKNESS_M = 0.05
SHELF_THICKNESS_M = 0.012  # A shelf may have objects beneath it.
MAX_SHELVES = 8
MIN_SHELF_SIDE_M = 0.1
MIN_SHELF_FILL = 0.6  # The share of its enclosing rectangle that was seen.
MIN_LEVEL_NORMAL_Z = np.cos(np.radians(15))
MIN_SHELF_CLEARANCES = 3.0  # A lower surface is a part of the main support that the sensor bent.
MAX_SHELF_RANGE = 2.0  # A shelf's greatest distance from the origin, in camera distances.


def find_supports(
    surface: SceneSurface,
    fixed: np.ndarray,
    feet: Sequence[np.ndarray],
    workspace: Workspace,
    views: Sequence[PosedDepth],
) -> list[Support]:
    """Return the main support, then other tables at its height, and then the shelves.

    Args:
        surface: The fused surface.
        fixed: A (V,) mask of the vertices that belong to no object.
        feet: The (N, 3) underside of each object that stands on something fixed. Each gets a support.
        workspace: The extent of the main support if none of it was seen.
        views: The frames, which show where a support ends.
    """
    ground = surface.vertices[surface.support] if surface.support.any() else [workspace.low, workspace.high]
    low_feet = [foot for foot in feet if not foot[0, 2]]
    tops = np.concatenate([ground, *_find_other_tables(surface, fixed, low_feet)])
    main, *others = fit_supports(tops, low_feet, 0.0, MAIN_THICKNESS_M, views, surface.tolerance)
    for points, loads, height in _find_shelves(surface, fixed, [foot for foot in feet if foot[0, 2]]):
        others += fit_supports(points, loads, height, SHELF_THICKNESS_M, views, surface.tolerance)
    renamed = (other.model_copy(update={"name": f"support_{n}"}) for n, other in enumerate(others, start=2))
    return [main, *renamed]


def _find_other_tables(
    surface: SceneSurface, fixed: np.ndarray, feet: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Return the points of each separate surface at the main support's height that carries an object."""
    level = fixed & ~surface.support & (surface.normals[:, 2] > MIN_LEVEL_NORMAL_Z)
    level &= np.abs(surface.vertices[:, 2]) <= surface.clearances
    tables = []
    for rows in group_by_label(label_components(surface.mesh.faces, level), MIN_VERTICES):
        hull = convex_hull_2d(surface.vertices[rows, :2])
        if any(distance_outside_hull(hull, foot[:, :2]).min() < surface.tolerance for foot in feet):
            tables.append(surface.vertices[rows])
    return tables


def _find_shelves(
    surface: SceneSurface, fixed: np.ndarray, feet: Sequence[np.ndarray]
) -> list[tuple[np.ndarray, list[np.ndarray], float]]:
    """Return the points, object undersides and height of each shelf that is large or carries an object."""
    vertices, tolerance = surface.vertices, surface.tolerance
    level = fixed & (surface.normals[:, 2] > MIN_LEVEL_NORMAL_Z)
    level &= np.abs(vertices[:, 2]) > MIN_SHELF_CLEARANCES * surface.clearances
    patches = group_by_label(label_components(surface.mesh.faces, level), MIN_VERTICES)
    shelves = list[tuple[np.ndarray, list[np.ndarray], float]]()
    unplaced = dict(enumerate(feet))
    for rows in sorted(patches, key=len, reverse=True):
        points, height = vertices[rows], float(np.median(vertices[rows, 2]))
        center, sides, _ = enclosing_rectangle(points[:, :2])
        loads = [
            unplaced.pop(number)
            for number, foot in list(unplaced.items())
            if abs(foot[0, 2] - height) < tolerance
            and distance_outside_hull(convex_hull_2d(points[:, :2]), foot[:, :2]).min() < tolerance
        ]
        is_flat = np.quantile(np.abs(points[:, 2] - height), 0.9) < tolerance
        is_large = sides[1] > MIN_SHELF_SIDE_M and surface.areas[rows].sum() > MIN_SHELF_FILL * sides.prod()
        is_near = np.linalg.norm(center) < MAX_SHELF_RANGE * surface.camera_distance
        if loads or (is_flat and is_large and is_near and len(shelves) < MAX_SHELVES):
            shelves.append((points, loads, height))
    return shelves + [(foot[:0], [foot], float(foot[0, 2])) for foot in unplaced.values()]


@dataclass(frozen=True)
class _Grid:
    """A 2D grid over the rectangle around a support's points, with a border of extra cells."""

    scene_from_grid: np.ndarray  # The origin is the center of the rectangle.
    sides: np.ndarray
    cell: float

    @property
    def shape(self) -> tuple[int, int]:
        columns, rows = np.ceil(self.sides / self.cell).astype(int) + 2 * BORDER_CELLS
        return int(rows), int(columns)

    def to_plane(self, pixels: np.ndarray) -> np.ndarray:
        return np.asarray((pixels - (np.array(self.shape[::-1]) - 1) / 2) * self.cell)

    def to_pixels(self, points: np.ndarray) -> np.ndarray:
        return np.rint(points / self.cell + (np.array(self.shape[::-1]) - 1) / 2).astype(np.int32)

    def centers(self) -> np.ndarray:
        """Return the (rows, columns, 2) cell centers in the grid's frame."""
        return self.to_plane(np.indices(self.shape)[::-1].transpose(1, 2, 0))


def fit_supports(
    points: np.ndarray,
    feet: Sequence[np.ndarray],
    height: float,
    thickness: float,
    views: Sequence[PosedDepth],
    tolerance: float,
) -> list[Support]:
    """Fit a level slab to each table top at one height. Areas that no camera saw count as table.

    Args:
        points: (N, 3) scene-frame points seen on the tops.
        feet: The (N, 3) underside of each object that stands on them.
        height: The height of the tops.
        thickness: How far the slabs extend below that.
        views: Depth frames, posed in the scene frame.
        tolerance: The depth noise in meters.

    Returns:
        Supports with assumed physical values, the nearest to the origin first. All are named "support". A
        rectangular one has no outline.
    """
    is_foot = np.arange(len(points) + sum(map(len, feet))) >= len(points)
    points = np.concatenate([points, *feet])
    center, sides, angle = enclosing_rectangle(points[:, :2])
    sides = np.maximum(sides, thickness)
    cell = max(MIN_CELL_M, sides[0] / MAX_CELLS_ALONG)
    grid = _Grid(make_pose(rotation_about_z(angle), (*center, height)), sides, cell)
    on_top = transform_points(invert(grid.scene_from_grid), points)[:, :2]
    edge_error = max(MIN_EDGE_ERROR_M, tolerance, 1.5 * grid.cell)
    solid, void = _carve_grid(grid, on_top, views, tolerance)
    tops = _fit_tops(grid, on_top, is_foot, solid, void, edge_error)
    tops.sort(key=shapely.Point(invert(grid.scene_from_grid)[:2, 3]).distance)
    return [_make_support(grid.scene_from_grid, top, thickness, edge_error) for top in tops]


def _carve_grid(
    grid: _Grid, on_top: np.ndarray, views: Sequence[PosedDepth], tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the cells where depth rays hit the support (solid), and where they passed it (void)."""
    cells = transform_points(grid.scene_from_grid, np.pad(grid.centers().reshape(-1, 2), ((0, 0), (0, 1))))
    above = [view for view in views if view.world_from_camera[2, 3] > grid.scene_from_grid[2, 3] + tolerance]
    above = above[:: len(above) // MAX_CARVING_VIEWS + 1]
    counts = np.zeros((4, len(cells)), int)
    for view in above:
        elevation = view.world_from_camera[2, 3] - grid.scene_from_grid[2, 3]
        gaps, depths = measure_depth_gaps(cells, view)
        drops = gaps / np.maximum(depths, 1e-6) * elevation
        band = np.maximum(MAX_HIT_TOLERANCES * tolerance, MAX_HIT_RANGE_SHARE * depths)
        framed = (np.abs(project_normalized(cells, view)[0]) < 0.5).all(axis=1) & (depths < MAX_BLANK_RANGE_M)
        counts += [np.abs(drops) <= band, drops > MIN_PASS_HIT_BANDS * band, np.isnan(gaps) & framed, framed]
    hits, passes, blanks, frames = counts.reshape(4, *grid.shape)
    void = passes > hits
    is_dense = blanks[hits > 0].sum() < MAX_SUPPORT_BLANK_SHARE * frames[hits > 0].sum()
    if is_dense and _has_wide_baseline(above, grid):
        blank = (blanks >= np.maximum(MIN_BLANK_VIEWS, MIN_BLANK_SHARE * frames)) & (hits == 0)
        border = np.pad(np.zeros(np.subtract(grid.shape, 2), bool), 1, constant_values=True)
        if (blank & ~void)[border].sum() > void[border].sum():  # The void around the table is blank.
            void |= ndimage.binary_propagation(blank & border, mask=blank)
    solid = (hits > 0) & ~void
    columns, rows = grid.to_pixels(on_top).T
    solid[rows, columns] |= ~void[rows, columns]
    return solid, void


def _has_wide_baseline(views: Sequence[PosedDepth], grid: _Grid) -> bool:
    if len(views) < MIN_BLANK_VIEWS:
        return False
    eyes = np.array([view.world_from_camera[:3, 3] for view in views]) - grid.scene_from_grid[:3, 3]
    return bool(np.linalg.norm(np.ptp(eyes, axis=0)) > MIN_BLANK_BASELINE * np.median(eyes[:, 2]))


def _fit_tops(
    grid: _Grid,
    on_top: np.ndarray,
    is_foot: np.ndarray,
    solid: np.ndarray,
    void: np.ndarray,
    edge_error: float,
) -> list[shapely.Polygon]:
    """Return each table top's polygon in the grid's frame, fitted to the `solid` and `void` cells."""
    rectangle = shapely.box(*(-grid.sides / 2), *(grid.sides / 2))
    inset = (grid.sides / 2 - np.abs(grid.centers())).min(axis=2)
    void = _drop_specks(grid, void, on_top, edge_error)
    if not (void & (inset > BOX_EDGE_ERRORS * edge_error)).any():
        return [rectangle]
    # Within the points' hull, every cell that is not void is support. Outside, the nearest vote decides.
    corners = cv2.convexHull(grid.to_pixels(on_top))
    in_hull = cv2.fillConvexPoly(np.zeros(grid.shape, np.uint8), corners, 1) > 0
    nearest = ndimage.distance_transform_edt(~(solid | void), return_distances=False, return_indices=True)
    kept = ~void & (in_hull | solid[tuple(nearest)]) & (inset > -grid.cell)
    rim = solid & ndimage.binary_dilation(void, iterations=2) & ndimage.binary_dilation(~solid)
    parts = _trace_parts(grid, kept, on_top, is_foot)
    tops = []
    rim_owners, point_owners = (_find_nearest(parts, points) for points in (grid.centers()[rim], on_top))
    for number, top in enumerate(parts):
        own_rim, own_points = grid.centers()[rim][rim_owners == number], on_top[point_owners == number]
        disc = None if top.interiors else _fit_disc(own_rim, own_points, grid.centers()[void], edge_error)
        tops.append(_simplify_outline(top, edge_error) if disc is None else disc)
    return tops or [rectangle]


def _find_nearest(parts: Sequence[shapely.Polygon], points: np.ndarray) -> np.ndarray:
    """Return the index of the part that is nearest to each of (N, 2) points."""
    if len(parts) < 2:
        return np.zeros(len(points), int)
    return shapely.STRtree(parts).nearest(shapely.points(points))


def _drop_specks(grid: _Grid, void: np.ndarray, on_top: np.ndarray, edge_error: float) -> np.ndarray:
    """Return the empty-cell mask `void` without the holes that are too narrow or lie under an object."""
    void = ndimage.binary_opening(void, iterations=max(1, round(edge_error / grid.cell / 2)))
    labels, count = ndimage.label(void)
    widths = 2 * grid.cell * ndimage.distance_transform_edt(void)
    beyond = (np.abs(grid.centers()) > grid.sides / 2 - edge_error).any(axis=2)
    columns, rows = grid.to_pixels(on_top).T
    for label in range(1, count + 1):
        region = labels == label
        if not (region & beyond).any():
            inner = ndimage.binary_erosion(ndimage.binary_fill_holes(region), iterations=BORDER_CELLS)
            if widths[region].max() < MIN_HOLE_WIDTH_M or inner[rows, columns].any():
                void[region] = False
    return np.asarray(void)


def _trace_parts(
    grid: _Grid, kept: np.ndarray, on_top: np.ndarray, is_foot: np.ndarray
) -> list[shapely.Polygon]:
    """Return a polygon for each region of the mask `kept` that holds enough points or carries an object."""
    labels, count = ndimage.label(ndimage.binary_opening(kept, np.ones((3, 3))))
    columns, rows = grid.to_pixels(on_top).T
    shares = np.bincount(labels[rows, columns], minlength=count + 1)[1:] / len(on_top)
    is_loaded = np.isin(np.arange(1, count + 1), labels[rows, columns][is_foot])
    parts = []
    for label in 1 + np.flatnonzero((shares >= MIN_ISLAND_SHARE) | is_loaded):
        image = (labels == label).astype(np.uint8)
        contours = cv2.findContours(image, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
        largest_first = sorted(contours, key=cv2.contourArea, reverse=True)
        shell, *holes = (grid.to_plane(contour[:, 0]) for contour in largest_first)
        part = shapely.Polygon(shell).buffer(grid.cell / 2, join_style="mitre")
        for hole in holes:
            part = part.difference(shapely.make_valid(shapely.Polygon(hole)).buffer(-grid.cell / 2))
        parts.append(max(shapely.get_parts(part), key=shapely.area))
    return parts


def _fit_disc(
    rim: np.ndarray, on_top: np.ndarray, void: np.ndarray, edge_error: float
) -> shapely.Polygon | None:
    """Return the disc fitted to a table top's (N, 2) edge points `rim`, or None if it is not round."""
    if len(rim) < DISC_CORNERS:
        return None
    a, b, c = np.linalg.lstsq(np.column_stack([2 * rim, np.ones(len(rim))]), (rim**2).sum(axis=1))[0]
    fit = least_squares(
        lambda circle: np.linalg.norm(rim - circle[:2], axis=1) - circle[2],
        (a, b, np.sqrt(c + a * a + b * b)),
        loss="soft_l1",
        f_scale=edge_error / 2,
    )
    center, radius = fit.x[:2], fit.x[2]
    bearings = np.sort(np.arctan2(*(rim - center).T))
    arc = 2 * np.pi - np.diff(bearings, append=bearings[0] + 2 * np.pi).max()
    slack = BOX_EDGE_ERRORS * edge_error
    fits = (
        arc > MIN_DISC_ARC_RAD
        and np.quantile(np.abs(fit.fun), 0.9) < edge_error
        and np.quantile(np.linalg.norm(on_top - center, axis=1), 0.995) < radius + slack
        and np.linalg.norm(void - center, axis=1).min() > radius - 2 * slack
    )
    return shapely.Point(center).buffer(radius, quad_segs=DISC_CORNERS // 4) if fits else None


def _simplify_outline(top: shapely.Polygon, edge_error: float) -> shapely.Polygon:
    """Simplify a table top's outline to within `edge_error`, and limit its number of concave corners."""
    hull = top.convex_hull
    if hull.difference(top).buffer(-edge_error / 2).is_empty:
        return hull.simplify(edge_error / 2)
    top = top.simplify(edge_error)
    shell, *holes = (_sharpen_inner_corners(ring, edge_error) for ring in _list_rings(top))
    if (sharp := shapely.Polygon(shell, holes)).is_valid:
        top = sharp
    while sum((_measure_turns(ring) < 0).sum() for ring in _list_rings(top)) > MAX_INNER_CORNERS:
        top = _fill_smallest_dent(top)
    return top


def _fill_smallest_dent(top: shapely.Polygon) -> shapely.Polygon:
    """Return the polygon `top` without the concave corner whose removal adds the least area."""
    rings, options = _list_rings(top), [top.convex_hull]
    for number, ring in enumerate(rings):
        for index in np.flatnonzero(_measure_turns(ring) < 0):
            fewer = [*rings[:number], np.delete(ring, index, axis=0), *rings[number + 1 :]]
            shell, *holes = (shape for shape in fewer if len(shape) > 2)
            options.append(shapely.Polygon(shell, holes))
    return min((shape for shape in options if shape.is_valid), key=shapely.area)


def _sharpen_inner_corners(ring: np.ndarray, edge_error: float) -> np.ndarray:
    """Remove a ring's concave corners that are within the noise, and merge pairs that form a bevel."""
    if len(ring) <= 4:
        return ring
    is_inner = _measure_turns(ring) < 0
    for index in np.flatnonzero(is_inner):
        before, start, end, after, *others = np.roll(ring, 1 - index, axis=0)
        if shapely.LineString([before, end]).distance(shapely.Point(start)) < edge_error:
            return _sharpen_inner_corners(np.delete(ring, index, axis=0), edge_error)
        if not is_inner[(index + 1) % len(ring)]:
            continue
        along = np.linalg.lstsq(np.column_stack([start - before, end - after]), end - start)[0][0]
        corner = start + along * (start - before)
        if np.linalg.norm(corner - (start, end), axis=1).max() < MAX_BEVEL_EDGE_ERRORS * edge_error:
            return _sharpen_inner_corners(np.array([before, corner, after, *others]), edge_error)
    return ring


def _list_rings(top: shapely.Polygon) -> list[np.ndarray]:
    """Return the (N, 2) corners of the outline and of each hole, with the support to their left."""
    return [shapely.get_coordinates(ring)[:-1] for ring in shapely.get_rings(shapely.orient_polygons(top))]


def _measure_turns(ring: np.ndarray) -> np.ndarray:
    """Return the turning angle at each corner of a polygon's ring, negative at a concave corner."""
    corners = ring @ (1, 1j)
    return np.asarray(np.angle((np.roll(corners, -1) - corners) / (corners - np.roll(corners, 1))))


def _make_support(
    scene_from_grid: np.ndarray, top: shapely.Polygon, thickness: float, edge_error: float
) -> Support:
    center, sides, angle = enclosing_rectangle(shapely.get_coordinates(top))
    turn = rotation_about_z(angle)
    top = shapely.transform(top, lambda points: (points - center) @ turn[:2, :2])
    bounds = _fit_box(top, sides, max(BOX_EDGE_ERRORS * edge_error, BOX_EDGE_SHARE * sides[0]))
    if bounds is None:
        outline, *holes = (ring.tolist() for ring in _list_rings(top))
    else:
        outline = None
        holes = []
        center, sides = center + turn[:2, :2] @ bounds.mean(axis=0), np.ptp(bounds, axis=0)
    return Support(
        name="support",
        scene_from_support=(scene_from_grid @ make_pose(turn, (*center, 0))).tolist(),
        size=[*sides, thickness],
        friction=PhysicalValue(value=DEFAULT_SUPPORT_FRICTION),
        restitution=PhysicalValue(value=0.0),
        outline=outline,
        holes=holes,
    )


def _fit_box(top: shapely.Polygon, sides: np.ndarray, slack: float) -> np.ndarray | None:
    """Return the low and high corners of a rectangle that fits the polygon within `slack`, or None."""
    bounds = np.array([-sides / 2, sides / 2])
    if sides.min() <= 2 * slack:
        return bounds
    core = bounds - slack * np.sign(bounds)
    if not top.covers(shapely.box(*core.ravel())):
        return None
    fitted = bounds.copy()
    for end, axis in np.ndindex(2, 2):  # Each side moves to the mean place of the edge along it.
        strip = core.copy()
        strip[:, axis] = core[end, axis], bounds[end, axis]
        band = shapely.box(*strip.ravel())
        fitted[end, axis] -= np.sign(bounds[end, axis]) * slack * band.difference(top).area / band.area
    return fitted
