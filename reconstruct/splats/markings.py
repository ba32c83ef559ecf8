"""Find the markings on a surface, such as tape or an inset plate, and continue them straight across a hole.

A marking is too rare for quilting, which would find no patch to continue it and scatter pieces of it instead.
"""

import cv2
import numpy as np
from scipy import ndimage

MEDIAN_WINDOW_PX = 99
# A marking differs from the median color by this multiple of the texture's quantile, and by a minimum.
TEXTURE_QUANTILE, MIN_CONTRAST_RATIO, MIN_CONTRAST = 0.8, 3.5, 0.12
MIN_EDGE_STEP = 0.5  # Across its outline, its contrast changes by this share of that threshold.
EDGE_PX = 2  # The width of a marking's blurred edge.

COARSE_STEP_DEGREES, FINE_STEP_DEGREES = 2.0, 0.4
MAX_DIRECTIONS = 3
MIN_BRIDGE_PX = 20
MIN_STUB_PX, MIN_STUB_SHARE = (
    6,
    0.15,
)  # A marking must run this far, and this share of the gap, on both sides.
MAX_COLOR_DIFFERENCE = 0.2
CROP_MARGIN_PX = 40


def find_markings(image: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return a mask of the `known` pixels whose color is far from that of the texture around them."""
    levels = (255 * image.clip(0, 1)).astype(np.uint8)
    contrasts = np.linalg.norm(image - cv2.medianBlur(levels, MEDIAN_WINDOW_PX) / 255, axis=2)
    threshold = max(MIN_CONTRAST_RATIO * np.quantile(contrasts[known], TEXTURE_QUANTILE), MIN_CONTRAST)
    unusual = known & (contrasts > threshold)
    labels, count = ndimage.label(unusual)
    outline = unusual & ndimage.binary_dilation(known & ~unusual)
    steps = ndimage.morphological_gradient(cv2.GaussianBlur(contrasts, (0, 0), 1), 3)[outline]
    # Glare and shadows are as unusual, but their outlines are soft.
    sharpness = np.bincount(labels[outline], steps - MIN_EDGE_STEP * threshold, count + 1)
    return (sharpness > 0)[labels]


def bridge_markings(
    image: np.ndarray, markings: np.ndarray, hole: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Join markings that face each other across the hole. Return the new image and the changed pixels."""
    image, bridged = image.copy(), np.zeros_like(hole)
    labels = ndimage.label(hole)[0]
    for number, box in enumerate(ndimage.find_objects(labels), start=1):
        crop = tuple(slice(max(side.start - CROP_MARGIN_PX, 0), side.stop + CROP_MARGIN_PX) for side in box)
        gap = labels[crop] == number
        if not (ndimage.binary_dilation(gap) & markings[crop]).any():
            continue
        for _ in range(MAX_DIRECTIONS):
            layers = np.dstack([gap, markings[crop], bridged[crop]]).astype(np.uint8)
            angle = _choose_direction(image[crop], layers, np.arange(0, 180, COARSE_STEP_DEGREES))
            nearby = angle + np.arange(-COARSE_STEP_DEGREES, COARSE_STEP_DEGREES, FINE_STEP_DEGREES)
            bridge = _Bridge(image[crop], layers, _choose_direction(image[crop], layers, nearby))
            if bridge.area < MIN_BRIDGE_PX:
                break
            colors, mask = bridge.draw()
            mask &= gap & ~bridged[crop]
            image[crop][mask] = colors[mask]
            bridged[crop] |= mask
    return image, bridged


def _choose_direction(image: np.ndarray, layers: np.ndarray, angles: np.ndarray) -> float:
    return float(angles[np.argmax([_Bridge(image, layers, angle).area for angle in angles])])


class _Bridge:
    """The runs of a hole, along one direction, that have the same marking at both ends.

    `layers` holds the masks of the hole, the markings and earlier bridges. It is rotated by `degrees`, so
    that each run lies in one row.
    """

    def __init__(self, image: np.ndarray, layers: np.ndarray, degrees: float) -> None:
        self._image, (height, width) = image, image.shape[:2]
        self._side = int(np.hypot(height, width)) + 1
        self._turn = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1)
        self._turn[:, 2] += (self._side - width) / 2, (self._side - height) / 2
        turned = cv2.warpAffine(layers, self._turn, (self._side, self._side), flags=cv2.INTER_NEAREST)
        changes = np.flatnonzero(np.diff(turned[..., 0].ravel(), prepend=0, append=0))
        self._rows, self._firsts = np.divmod(changes[::2], self._side)
        self._lengths = changes[1::2] - changes[::2]
        stubs = np.maximum(MIN_STUB_PX, MIN_STUB_SHARE * self._lengths).astype(int)
        reaches = np.linspace(EDGE_PX, stubs, 3).astype(int)
        columns = np.vstack([self._firsts - reaches, self._firsts + self._lengths - 1 + reaches])
        colors = self._sample(columns)
        self._ends = colors[0], colors[3]
        self._joins = turned[self._rows, columns.clip(0, self._side - 1), 1].all(axis=0)
        self._joins &= np.linalg.norm(np.ptp(colors, axis=0), axis=1) < MAX_COLOR_DIFFERENCE
        is_new = turned[self._rows, np.minimum(self._firsts + self._lengths // 2, self._side - 1), 2] == 0
        self.area = int(self._lengths[self._joins & is_new].sum())

    def _sample(self, columns: np.ndarray) -> np.ndarray:
        back = cv2.invertAffineTransform(self._turn)
        x, y = (across * columns + down * self._rows + offset for across, down, offset in back)
        return np.stack(
            [
                ndimage.map_coordinates(plane, (y, x), order=1, mode="nearest")
                for plane in self._image.transpose(2, 0, 1)
            ],
            axis=-1,
        )

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        """Return an image in which each run blends its ends' colors, and a mask of the joining runs."""
        canvas = np.zeros((self._side, self._side, 4), np.float32)
        for row, first, length, start, end, joins in zip(
            self._rows, self._firsts, self._lengths, *self._ends, self._joins, strict=True
        ):
            run = canvas[row, max(first - 1, 0) : first + length + 1]
            run[:] = np.linspace((*start, joins), (*end, joins), len(run))
        canvas[..., 3] = cv2.dilate(canvas[..., 3], np.ones((2 * EDGE_PX + 3, 1)))
        drawn = np.asarray(canvas[..., :3].any(axis=2))
        layers = np.dstack([canvas * drawn[..., None], drawn]).astype(np.float32)
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        planes = [
            cv2.warpAffine(plane, self._turn, self._image.shape[1::-1], flags=flags)
            for plane in cv2.split(layers)
        ]
        return np.dstack(planes[:3]) / np.maximum(planes[4], 1e-6)[..., None], planes[3] > 0.5
