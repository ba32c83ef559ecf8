"""Inpaint an image with its own texture: graph-cut quilting, then Poisson blending.

Patches are placed in the order of Criminisi et al. (2004), found by an exhaustive FFT search, and joined
along minimum cuts (Kwatra et al. 2003).
"""

import cv2
import numpy as np
from scipy import fft, ndimage, sparse
from scipy.sparse.csgraph import breadth_first_order, maximum_flow
from scipy.sparse.linalg import splu

from reconstruct.splats.markings import EDGE_PX, bridge_markings, find_markings

CELL_SIDES_PX = (
    24,
    16,
    12,
    8,
    4,
)  # One patch fills one cell, and is twice as wide. The first that fits wins.
MIN_SOURCE_SHARE = 0.25  # A patch size fits if it can be centered on this share of the source pixels.
MAX_PATCHES = 200  # No smaller size is tried once a hole takes this many.
GRAIN_SIGMA_PX = 2.0
MIN_CONTRAST = 0.004  # Texture with a smaller standard deviation counts as plain.

# The weights of a source patch's costs. A patch with unrelated texture of equal contrast costs 2.
COLOR_COST = 0.05  # For its mean color, relative to its texture.
SLOPE_COST = 0.5  # Likewise for the change of color across it, which blending would add up to blotches.
CONTRAST_COST = 2.0  # For the squared log ratio of its contrast to that around the cell.
REPEAT_COST, MAX_REPEAT_COST = 0.15, 0.45  # For each earlier use, and for all of them.
DISTANCE_COST = 0.04  # For each patch width between it and the cell.

CUT_LEVELS = 1000  # The minimum cut needs integer capacities.
SCREENING = 1e-6  # Holds a region that touches no known pixel at the smooth fill's color.


def inpaint_image(image: np.ndarray, known: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """Fill the `hole` of an RGB image with patches of its `known` pixels. Nothing is random.

    Pixels that are in neither (H, W) mask have no influence, and stay as they are.
    """
    smooth = fill_smoothly(image, known)
    markings = find_markings(smooth, known)
    smooth, bridged = bridge_markings(smooth, markings, hole)
    texture = known & ~ndimage.binary_dilation(markings, iterations=EDGE_PX)
    rest = hole & ~bridged
    if rest.any():
        sources = _choose_sources(texture, int(rest.sum()))
        shifts = (
            _Quilter(smooth, texture, *sources).fill(rest) if sources else np.zeros((*hole.shape, 2), int)
        )
        smooth = _blend(smooth, texture, rest, shifts)
    return np.where(hole[..., None], smooth, image)


def _choose_sources(texture: np.ndarray, hole_area: int) -> tuple[np.ndarray, int] | None:
    """Return a mask of the possible centers of patches, and the cells' side, or None if there is no room."""
    choice = None
    for cell in CELL_SIDES_PX:
        centers = ndimage.minimum_filter(texture, 2 * cell + 2, mode="constant")
        if centers.any():
            choice = centers, cell
        if centers.sum() > MIN_SOURCE_SHARE * texture.sum() or hole_area > MAX_PATCHES * cell**2:
            break
    return choice


def fill_smoothly(image: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Fill an (H, W, C) image where its (H, W) `weights` are below 1, by pull-push interpolation."""
    weights = np.minimum(weights, 1).astype(np.float32)[..., None]
    image = image.astype(np.float32)
    if max(image.shape[:2]) <= 2:
        mean = (weights * image).sum(axis=(0, 1)) / max(weights.sum(), 1e-20)
        return weights * image + (1 - weights) * mean
    shares = cv2.pyrDown(weights)
    means = np.atleast_3d(cv2.pyrDown(weights * image)) / np.maximum(shares, 1e-20)[..., None]
    coarse = np.atleast_3d(cv2.pyrUp(fill_smoothly(means, 2 * shares), dstsize=image.shape[1::-1]))
    return weights * image + (1 - weights) * coarse


def blur_known(image: np.ndarray, weights: np.ndarray, sigma: float) -> np.ndarray:
    """Blur an (H, W, C) image by normalized convolution, and fill in what lies far from any weight."""
    weights = weights.astype(np.float32)
    shares = cv2.GaussianBlur(weights, (0, 0), sigma)
    sums = np.atleast_3d(cv2.GaussianBlur(weights[..., None] * image.astype(np.float32), (0, 0), sigma))
    return fill_smoothly(sums / np.maximum(shares, 1e-20)[..., None], 4 * shares)


class _Quilter:
    """Chooses a source patch for each cell of a hole. Patches match by detail, whatever their brightness."""

    def __init__(self, image: np.ndarray, known: np.ndarray, centers: np.ndarray, cell: int) -> None:
        self._cell, self._known = cell, known
        base = blur_known(image, known, cell / 2)
        self._detail = (image - base) * known[..., None]
        self._centers = np.argwhere(centers)
        slopes = np.sqrt(SLOPE_COST) * cell * np.dstack(np.gradient(base, axis=(0, 1)))
        self._trends = np.dstack([np.sqrt(COLOR_COST) * base, slopes]).astype(np.float32)
        self._center_trends = np.ascontiguousarray(self._trends[centers].T)
        self._rows, self._columns = self._centers.T.astype(np.float32)
        energy = np.square(self._detail).sum(axis=2)
        # A mean of logarithms is low if any part of the patch is blurred.
        grain = np.square(image - blur_known(image, known, GRAIN_SIGMA_PX)).sum(axis=2) + MIN_CONTRAST**2 / 4
        log_energies = np.log(cv2.blur(grain, (5, 5))) + np.log(
            cv2.blur(energy, (cell, cell)) + MIN_CONTRAST**2
        )
        log_contrasts = cv2.blur(log_energies, (2 * cell, 2 * cell)) / 4
        self._log_contrasts = log_contrasts[centers]
        self._wanted_contrasts = blur_known(log_contrasts[..., None], centers, cell)[..., 0]
        (top, left), (bottom, right) = self._centers.min(axis=0) - cell, self._centers.max(axis=0) + cell
        layers = np.dstack([self._detail, energy])[top:bottom, left:right].transpose(2, 0, 1)
        self._size = tuple(fft.next_fast_len(side, real=True) for side in layers.shape[1:])
        self._spectra = fft.rfft2(layers, self._size)
        self._corners = np.ravel_multi_index(tuple((self._centers - cell - (top, left)).T), self._size)
        self._repeat_costs = np.zeros(len(self._centers), np.float32)

    def fill(self, hole: np.ndarray) -> np.ndarray:
        """Return the (H, W, 2) rows and columns from each pixel of `hole` to its source."""
        cell, side = self._cell, 2 * self._cell
        border = ((side, side), (side, side))
        hole, filled = np.pad(hole, border), np.pad(self._known, border)
        canvas = np.pad(self._detail, (*border, (0, 0)))
        shifts = np.zeros((*hole.shape, 2), int)
        pixels = np.argwhere(hole)
        first = pixels.min(axis=0, initial=max(hole.shape))
        corners = np.unique((pixels - first) // cell, axis=0) * cell + first - cell // 2
        windows = [np.s_[row : row + side, column : column + side] for row, column in corners]
        inner = np.pad(np.ones((cell, cell), bool), cell // 2)

        def measure_priority(number: int) -> float:
            context = filled[windows[number]]
            energy = np.square(canvas[windows[number]]).sum() / max(context.sum(), 1)
            return float(context.mean() * (energy + MIN_CONTRAST**2) ** 0.25)

        priorities = {number: measure_priority(number) for number in range(len(windows))}
        while priorities:
            number = max(priorities, key=priorities.__getitem__)
            del priorities[number]
            window, center = windows[number], corners[number] - side + cell
            source = self._find_source(canvas[window], filled[window], center)
            patch = self._detail[source[0] - cell : source[0] + cell, source[1] - cell : source[1] + cell]
            taken = _cut_overlap(canvas[window], patch, hole[window] & filled[window], hole[window] & inner)
            taken |= hole[window] & ~filled[window]
            canvas[window][taken], shifts[window][taken] = patch[taken], source - center
            filled[window] |= taken
            for other in np.flatnonzero(np.abs(corners - corners[number]).max(axis=1) < side).tolist():
                if other in priorities:
                    priorities[other] = measure_priority(other)
        return shifts[side:-side, side:-side]

    def _find_source(self, context: np.ndarray, mask: np.ndarray, center: np.ndarray) -> np.ndarray:
        """Return the center of the patch that best continues the pixels of `context` that are in `mask`."""
        weights = mask / np.float32(max(mask.sum(), 1))
        kernels = np.dstack([context * weights[..., None], weights]).transpose(2, 0, 1)
        spectra = fft.fft(fft.rfft(kernels, self._size[1]), self._size[0], axis=1)
        products = self._spectra * spectra.conj()
        sums = fft.irfft2(np.stack([products[:-1].sum(axis=0), products[-1]]), self._size)
        covariances, energies = sums.reshape(2, -1).take(self._corners, axis=1)
        energies = energies.clip(0) + np.float32(MIN_CONTRAST**2)
        energy = float((np.square(context).sum(axis=2) * weights).sum() + MIN_CONTRAST**2)
        pixel = tuple(center.clip(0, np.subtract(self._known.shape, 1)))
        trend_errors = np.square(self._center_trends - self._trends[pixel][:, None]).sum(axis=0)
        # Dividing by the contrasts removes the squared difference's preference for plain patches.
        costs = (energies + energy - 2 * covariances) / np.sqrt(energies * energy)
        costs += trend_errors / energy + np.minimum(self._repeat_costs, MAX_REPEAT_COST)
        costs += CONTRAST_COST * np.square(self._log_contrasts - self._wanted_contrasts[pixel])
        source = self._centers[(costs + DISTANCE_COST * self._measure_patch_widths(center)).argmin()]
        self._repeat_costs += REPEAT_COST * (1 - 2 * self._measure_patch_widths(source)).clip(0)
        return source

    def _measure_patch_widths(self, pixel: np.ndarray) -> np.ndarray:
        row, column = pixel.tolist()
        return np.sqrt(np.square(self._rows - row) + np.square(self._columns - column)) / (2 * self._cell)


def _cut_overlap(old: np.ndarray, new: np.ndarray, overlap: np.ndarray, core: np.ndarray) -> np.ndarray:
    """Return the pixels of `overlap` that take the `new` patch, so that the seam is the least visible.

    The seam runs between the window's border, which keeps its pixels, and the `core`, which does not.
    """
    inside = np.pad(np.ones(np.subtract(overlap.shape, 2), bool), 1)
    free = overlap & inside & ~core
    if not free.any():
        return overlap & core
    count = int(free.sum())
    nodes = np.where(core, count, count + 1)  # These two are the source and the sink.
    nodes[free] = np.arange(count)
    errors = np.linalg.norm(old - new, axis=2)
    levels = (CUT_LEVELS * errors / (errors.max() + 1e-9)).astype(np.int32) + CUT_LEVELS // 50
    starts, ends = _list_neighbors(overlap | core)
    ends_at = nodes.ravel()[starts], nodes.ravel()[ends]
    graph = sparse.csr_array((levels.ravel()[starts] + levels.ravel()[ends], ends_at), (count + 2,) * 2)
    residual = graph - maximum_flow(graph, count, count + 1).flow
    return overlap & np.isin(nodes, breadth_first_order(residual > 0, count, return_predecessors=False))


def _list_neighbors(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat indices of every ordered pair of adjacent pixels in a mask."""
    index = np.arange(mask.size).reshape(mask.shape)
    across, down = index[:, :-1][mask[:, :-1] & mask[:, 1:]], index[:-1][mask[:-1] & mask[1:]]
    first, second = np.concatenate([across, down]), np.concatenate([across + 1, down + mask.shape[1]])
    return np.concatenate([first, second]), np.concatenate([second, first])


def _blend(image: np.ndarray, known: np.ndarray, hole: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Solve Poisson's equation for a hole with its sources' gradients, and the `known` pixels as boundary."""
    colors, is_free = image.reshape(hole.size, -1).astype(float), hole.ravel()
    steps = (shifts @ (hole.shape[1], 1)).ravel()
    starts, ends = _list_neighbors(hole | known)
    starts, ends = starts[is_free[starts]], ends[is_free[starts]]
    inner = is_free[ends]
    # Across a seam, the gradient is the mean of those in the two sources.
    both = steps[starts], np.where(inner, steps[ends], steps[starts])
    gradients = sum((colors[starts + step] - colors[ends + step]) * (step != 0)[:, None] for step in both) / 2
    count, numbers = int(hole.sum()), np.cumsum(is_free) - 1
    rows = numbers[starts]
    links = sparse.csc_array((np.ones(inner.sum()), (rows[inner], numbers[ends[inner]])), (count, count))
    laplacian = sparse.diags_array(np.bincount(rows, minlength=count) + SCREENING, format="csc") - links
    terms = gradients + colors[ends] * ~inner[:, None]
    sums = np.column_stack([np.bincount(rows, column, count) for column in terms.T])
    solver = splu(laplacian, "MMD_AT_PLUS_A", options={"SymmetricMode": True})
    colors[is_free] = solver.solve(sums + SCREENING * colors[is_free])
    return colors.reshape(image.shape).astype(np.float32)
