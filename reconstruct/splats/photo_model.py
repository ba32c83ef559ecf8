"""Model how each photo differs from a render: in pose, exposure, motion blur and passing occluders.

Training would otherwise explain those differences with blur and floaters. Each photo's model is fitted to
renders of the splats while they train, and the color loss compares the photo with the render as that model
alters it.
"""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn.functional import conv2d, pad

from cuda_kernels.loss import compute_color_loss
from cuda_kernels.views import Rendering
from reconstruct.core.pinhole import scale_camera
from reconstruct.scans.depth import resample_nearest
from reconstruct.splats.photos import Photo
from reconstruct.tracking.twists import (
    compute_adjoint,
    make_image_motion_matrix,
    make_twist_units,
    twist_to_pose,
)

SSIM_SHARE = 0.2
MIN_FIT_OPACITY, MIN_FIT_POINTS, MAX_FIT_POINTS = 0.9, 200, 12_000

USABLE_COLORS = (0.04, 0.96)  # Darker values are noise, and brighter ones may be clipped.
# Gloss also brightens a photo. With this shrinkage, the harmonics take over whatever they can explain.
GAIN_SHRINKAGE = 0.85

BAND_SIGMAS_PX = (1.0, 5.0)  # Poses are fitted to band-passed images, which lack noise and reflections.
POSE_ITERATIONS = 3
POSE_PRIOR_SIGMA = 0.003  # The assumed error of a given pose, in radians and as a fraction of depth.
INDEPENDENT_POINTS = 300  # Neighboring pixels share their errors, so a photo counts as this many.
CAUCHY_SCALE = 3.0  # In standard deviations of the residuals.

BLUR_SIGMA_RANGE_PX = (0.7, 5.0)  # Less blur is ignored.
SHARP_PHOTO_SHARE = 0.6  # These photos count as sharp, since a calibration error also looks like blur.

CELLS_ACROSS = 80  # Exposure and occluders are estimated on a grid this wide.
MIN_OCCLUDER_CONTRAST, OCCLUDER_CONTRAST_RATIO = 0.12, 5.0  # The ratio is to a low quantile of all cells.
# Adam rescales gradients, so a surface that was mistaken for an occluder is still learned at this weight.
OCCLUDER_WEIGHT = 0.03
MIN_PHOTOS_FOR_ATTACHED = 6  # With fewer photos, nothing counts as attached to the camera.


class PhotoModel:
    """One photo's pose correction, gain per color channel, Gaussian blur and mask of occluders.

    The model does not depend on the photo's resolution, so it also applies to a crop of the photo.
    """

    def __init__(self, world_from_camera: np.ndarray, typical_depth: float) -> None:
        self._given = world_from_camera
        self._prior = np.diag((POSE_PRIOR_SIGMA * make_twist_units(typical_depth)) ** -2)
        self.image_motion_from_twist = make_image_motion_matrix(typical_depth)
        self.twist, self.log_gain = np.zeros(6), np.zeros(3)
        self.blur = np.zeros((2, 2))  # The covariance, in squared focal lengths.
        self.occluded = np.zeros((1, 1), bool)
        self.attached: np.ndarray | None = None  # The cells that show something attached to the camera.
        self._cell_intrinsics = np.eye(3)

    @property
    def world_from_camera(self) -> np.ndarray:
        return np.asarray(self._given @ twist_to_pose(self.twist))

    def fit(self, photo: Photo, rendering: Rendering) -> None:
        """Update the model from the whole photo, and from a render at the model's current pose."""
        rendered, observed = rendering.color[0].cpu().numpy(), photo.color[0].cpu().numpy()
        depth = rendering.depth[0].cpu().numpy() * (rendering.opacity[0].cpu().numpy() > MIN_FIT_OPACITY)
        if photo.moving is not None:
            depth *= ~photo.moving
        grid, self._cell_intrinsics = scale_camera(
            depth.shape, photo.intrinsics, CELLS_ACROSS / max(depth.shape)
        )
        rendered_cells, observed_cells = _average_cells(rendered, grid), _average_cells(observed, grid)
        covered = _average_cells((depth > 0)[None].astype(np.float32), grid)[..., 0] > 0.99
        gain = _fit_gain(rendered_cells[covered], observed_cells[covered])
        self.log_gain = GAIN_SHRINKAGE * np.log(gain)
        self.occluded = _find_occluders(np.minimum(rendered_cells * gain, 1), observed_cells, covered)
        depth *= ~self._resample_cells(self.occluded, photo)
        expected = cv2.filter2D(
            np.einsum("c,cvu->vu", gain, rendered), -1, self._make_blur_kernel(photo, 0.0)
        )
        self._fit_pose_and_blur(
            _band_pass(expected), _band_pass(observed.sum(axis=0)), depth, photo.intrinsics
        )

    def compute_color_gradient(self, photo: Photo, color: Tensor, weight: float = 1.0) -> Tensor:
        """Return `weight` times the color loss's gradient with respect to the (1, 3, H, W) render `color`."""
        kernel = self._make_blur_kernel(photo, BLUR_SIGMA_RANGE_PX[0])
        expected = _multiply(_convolve(color, kernel), np.exp(self.log_gain)[:, None, None], limit=1.0)
        gradient = compute_color_loss(expected, photo.color, SSIM_SHARE)[1]
        weights = np.array(weight)
        if self.occluded.any():
            weights = weights * np.where(self._resample_cells(self.occluded, photo), OCCLUDER_WEIGHT, 1)
        if self.attached is not None:
            weights = weights * ~self._resample_cells(self.attached, photo)
        if photo.moving is not None:
            weights = weights * ~photo.moving
        return _convolve(gradient if np.all(weights == 1) else _multiply(gradient, weights), kernel)

    def _resample_cells(self, cells: np.ndarray, photo: Photo) -> np.ndarray:
        return resample_nearest(cells, self._cell_intrinsics, photo.intrinsics, photo.color.shape[2:])

    def _make_blur_kernel(self, photo: Photo, min_sigma: float) -> np.ndarray:
        covariance = self.blur * photo.intrinsics[0, 0] ** 2
        sigma = np.sqrt(max(np.linalg.eigvalsh(covariance)[1], 0))
        radius = int(np.ceil(2.5 * sigma)) if sigma > min_sigma else 0
        offsets = np.dstack(np.meshgrid(*[np.arange(-radius, radius + 1)] * 2))
        kernel = np.exp(
            -0.5 * ((offsets @ np.linalg.inv(covariance + 0.1 * np.eye(2))) * offsets).sum(axis=2)
        )
        return np.asarray(kernel / kernel.sum(), np.float32)

    def _fit_pose_and_blur(
        self, rendered: np.ndarray, observed: np.ndarray, depth: np.ndarray, intrinsics: np.ndarray
    ) -> None:
        """Align the photo with the render by Gauss-Newton, then explain the residuals by further blur."""
        v, u = (2 * index for index in np.nonzero(cv2.erode(depth, np.ones((3, 3)), borderValue=0)[::2, ::2]))
        if len(u) < 2 * MIN_FIT_POINTS:
            return
        across, down = (cv2.Sobel(rendered, -1, *order, scale=1 / 8)[v, u] for order in ((1, 0), (0, 1)))
        strengths = np.hypot(across, down) + np.abs(rendered[v, u]) / 2
        rows = np.argsort(-strengths)[: min(MAX_FIT_POINTS, len(u) // 2)]
        v, u, values = v[rows], u[rows], rendered[v[rows], u[rows]]
        flow_u, flow_v = _compute_flow_per_twist(u, v, depth[v, u], intrinsics)
        jacobian, step = flow_u * across[rows] + flow_v * down[rows], np.zeros(6)
        for _ in range(POSE_ITERATIONS):
            x, y = np.array([[u + step @ flow_u], [v + step @ flow_v]], np.float32)
            residuals = cv2.remap(observed, x, y, cv2.INTER_CUBIC, None, cv2.BORDER_REPLICATE)[0] - values
            variance = (1.48 * np.median(np.abs(residuals))) ** 2 + 1e-6
            weights = INDEPENDENT_POINTS / len(u) / (variance + (residuals / CAUCHY_SCALE) ** 2)
            gradient = jacobian @ (weights * residuals) + self._prior @ (self.twist + step)
            step -= np.linalg.solve((jacobian * weights) @ jacobian.T + self._prior, gradient)
        self.twist = self.twist + step

        # A blur of covariance C adds half the sum of C times the image's Hessian, as in the heat equation.
        orders = (((2, 0), 1 / 8), ((1, 1), 1 / 4), ((0, 2), 1 / 8))
        terms = np.array([cv2.Sobel(rendered, -1, *order, scale=scale)[v, u] for order, scale in orders])
        uu, uv, vv = np.linalg.solve((terms * weights) @ terms.T + np.eye(3), terms @ (weights * residuals))
        focal = intrinsics[0, 0]
        self.blur = _clip_variances(
            self.blur + np.array([[uu, uv], [uv, vv]]) / focal**2, (BLUR_SIGMA_RANGE_PX[1] / focal) ** 2
        )


def center_models(models: Sequence[PhotoModel]) -> None:
    """Remove what the models share, so that the splats keep the scan's frame, exposure and sharpness."""
    twists = _remove_common_motion(models)
    log_gain = np.mean([model.log_gain for model in models], axis=0)
    variance = np.quantile([np.linalg.eigvalsh(model.blur)[1] for model in models], SHARP_PHOTO_SHARE)
    for model, twist in zip(models, twists, strict=True):
        model.blur = _clip_variances(model.blur - variance * np.eye(2), np.inf)
        model.twist, model.log_gain = twist, model.log_gain - log_gain


def _remove_common_motion(models: Sequence[PhotoModel]) -> np.ndarray:
    """Return the (N, 6) twists without what one motion of the scene, or of every camera, explains."""
    twists = np.array([model.twist for model in models])
    by_scene = compute_adjoint(np.linalg.inv([model.world_from_camera for model in models]))
    basis = np.concatenate([by_scene, np.broadcast_to(np.eye(6), by_scene.shape)], axis=2)
    metric = models[0].image_motion_from_twist
    common = np.linalg.lstsq((metric @ basis).reshape(-1, 12), (twists @ metric.T).ravel(), rcond=1e-6)[0]
    return np.asarray(twists - basis @ common)


def mask_attached_occluders(models: Sequence[PhotoModel]) -> None:
    """Mask in every photo what reaches in from the border at one place in most photos, such as a gripper."""
    if len(models) < MIN_PHOTOS_FOR_ATTACHED or len({model.occluded.shape for model in models}) > 1:
        return
    common = np.mean([model.occluded for model in models], axis=0) > 0.5
    border = np.pad(np.zeros_like(common[1:-1, 1:-1]), 1, constant_values=True)
    attached = ndimage.binary_propagation(common & border, mask=common) if common.any() else common
    for model in models:
        model.attached = attached if attached.any() else None


def _clip_variances(covariance: np.ndarray, limit: float) -> np.ndarray:
    variances, axes = np.linalg.eigh(covariance)
    return np.asarray((axes * variances.clip(0, limit)) @ axes.T)


def _compute_flow_per_twist(
    u: np.ndarray, v: np.ndarray, depth: np.ndarray, intrinsics: np.ndarray
) -> np.ndarray:
    """Return the (2, 6, N) derivatives of N pixels' positions with respect to a twist of their camera."""
    fx, fy, cx, cy = intrinsics.flat[[0, 4, 2, 5]]
    x, y, inverse, zero = (u - cx) / fx, (v - cy) / fy, 1 / depth, np.zeros(len(u))
    across = fx * np.array([-inverse, zero, x * inverse, x * y, -1 - x * x, y])
    down = fy * np.array([zero, -inverse, y * inverse, 1 + y * y, -x * y, -x])
    return np.array([across, down])


def _average_cells(planes: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
    return np.dstack([cv2.resize(plane, grid[::-1], interpolation=cv2.INTER_AREA) for plane in planes])


def _band_pass(image: np.ndarray) -> np.ndarray:
    fine, coarse = (cv2.GaussianBlur(image, (0, 0), sigma) for sigma in BAND_SIGMAS_PX)
    return np.asarray(fine - coarse)


def _fit_gain(rendered: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Return the robust (3,) ratio of (N, 3) observed to rendered colors, or ones if few are usable."""
    both = np.hstack([rendered, observed])
    usable = ((both > USABLE_COLORS[0]) & (both < USABLE_COLORS[1])).all(axis=1)
    if usable.sum() < MIN_FIT_POINTS:
        return np.ones(3, np.float32)
    rendered, observed = rendered[usable], observed[usable]
    ratios = np.log(observed / rendered)
    deviations = np.abs(ratios - np.median(ratios, axis=0)).max(axis=1)
    inliers = deviations <= np.quantile(deviations, 0.7)
    return np.asarray(observed[inliers].sum(axis=0) / rendered[inliers].sum(axis=0))


def _find_occluders(rendered: np.ndarray, observed: np.ndarray, covered: np.ndarray) -> np.ndarray:
    """Return a mask of the cells in large regions whose colors the render does not explain."""
    differences = np.abs(rendered - observed).mean(axis=2) * covered
    limit = max(MIN_OCCLUDER_CONTRAST, OCCLUDER_CONTRAST_RATIO * float(np.quantile(differences, 0.35)))
    regions = cv2.morphologyEx((differences > limit).astype(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3)))
    return np.asarray(cv2.dilate(regions, np.ones((5, 5))) > 0)


# On the CPU these two functions avoid PyTorch, whose idle threads would spin on the kernels' cores.


def _multiply(images: Tensor, factors: np.ndarray, limit: float = np.inf) -> Tensor:
    if not images.is_cpu:
        return (images * images.new_tensor(factors)).clamp_(max=limit)
    product = images.numpy() * np.asarray(factors, np.float32)
    return torch.from_numpy(np.minimum(product, np.float32(limit), out=product))


def _convolve(images: Tensor, kernel: np.ndarray) -> Tensor:
    if kernel.size == 1:
        return images
    if images.is_cpu:
        planes = [
            cv2.filter2D(plane, -1, kernel, borderType=cv2.BORDER_REPLICATE) for plane in images.numpy()[0]
        ]
        return torch.from_numpy(np.stack(planes)[None])
    padded = pad(images, (len(kernel) // 2,) * 4, "replicate")
    return conv2d(padded, images.new_tensor(kernel).expand(3, 1, -1, -1), groups=3)
