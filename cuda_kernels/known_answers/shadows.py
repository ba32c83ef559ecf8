"""Check the shadow and contact shading kernels on a floor that is seen from straight above."""

import numpy as np
import torch

from cuda_kernels.contact_shading import UNIT_GAIN, ContactMap, ContactShading
from cuda_kernels.known_answers.workload import Workload, measure_max_error
from cuda_kernels.shadows import SHADOW_STRIDE_PX, Lighting, ShadowCaster, Shadows
from cuda_kernels.views import CameraImages, Views

BOX_HALF_SIDE_M = 0.25
BOX_HEIGHT_M = 0.35  # The height of the box's center.
CAMERA_HEIGHT_M = 1.0
MAX_PENUMBRA_M = 0.03
MAP_SIDE_TEXELS, MAP_TEXEL_M = 100, 0.04
LIGHTING = Lighting((0, 0, 1), 0.02, lamp_share=(0.75, 0.5, 0.25), sky_share=(0, 0, 0))


def check_shadows(device: torch.device, workload: Workload) -> float:
    """Return the largest error between a box's shadow and its footprint, over several box positions."""
    count, height, width = workload.environments, workload.height, workload.width
    planes = np.column_stack([np.vstack([np.eye(3), -np.eye(3)]), np.full(6, BOX_HALF_SIDE_M)])
    box = ShadowCaster(np.zeros(3), np.sqrt(3) * BOX_HALF_SIDE_M, BOX_HALF_SIDE_M, planes)
    shadows = Shadows.from_casters([[], [box]], LIGHTING, device)
    world_from_body = np.tile(np.eye(4), (count, 2, 1, 1))
    world_from_body[:, 1, :3, 3] = np.linspace((-0.2, 0.1, BOX_HEIGHT_M), (0.2, -0.1, BOX_HEIGHT_M), count)
    world_from_camera = np.diag([1.0, -1, -1, 1])
    world_from_camera[2, 3] = CAMERA_HEIGHT_M

    rows, columns = np.indices((height, width)).reshape(2, -1)
    rays = np.column_stack([columns, rows, np.ones_like(rows)]) @ np.linalg.inv(workload.intrinsics).T
    floor = CAMERA_HEIGHT_M * rays @ world_from_camera[:3, :3].T + world_from_camera[:3, 3]
    offsets = np.abs(floor[:, :2] - world_from_body[:, 1, None, :2, 3])
    beyond_edge_m = torch.from_numpy(np.maximum(offsets[..., 0], offsets[..., 1]) - BOX_HALF_SIDE_M)
    lattice_step_m = SHADOW_STRIDE_PX * CAMERA_HEIGHT_M / workload.intrinsics[0, 0]
    is_clear_of_edge = beyond_edge_m.abs() > MAX_PENUMBRA_M + lattice_step_m
    is_shaded = beyond_edge_m < 0

    occlusion = shadows.compute_occlusion(floor, np.zeros(len(floor), np.int32), world_from_body[0])
    lamp_hidden = torch.from_numpy(occlusion[:, 0])

    rgb = torch.randint(64, 256, (count, height, width, 3), generator=torch.Generator().manual_seed(0))
    depth = torch.full(rgb.shape[:3], CAMERA_HEIGHT_M, device=device)
    images = CameraImages(rgb.to(device, torch.uint8), depth, torch.zeros_like(depth, dtype=torch.int32))
    views = Views.from_poses(workload.intrinsics, world_from_camera, width, height, world_from_body)
    shadows.cast_on(images, views)
    gains = torch.where(is_shaded[..., None], (1 - torch.tensor(LIGHTING.lamp_share)).sqrt(), 1)
    errors = (images.rgb.cpu().flatten(1, 2) - gains * rgb.flatten(1, 2)) / 255
    return max(
        measure_max_error(lamp_hidden[is_clear_of_edge[0]], is_shaded[0, is_clear_of_edge[0]]),
        measure_max_error(errors * is_clear_of_edge[..., None], 0),
    )


def check_contact_shading(device: torch.device, workload: Workload) -> float:
    """Return the largest color error under a map whose left and right halves have different gains."""
    count, height, width = workload.environments, workload.height, workload.width
    halves = np.array([(64, 96, 160), (112, 32, 80)], np.uint8)
    texels = np.tile(halves.repeat(MAP_SIDE_TEXELS // 2, axis=0), (MAP_SIDE_TEXELS, 1, 1))
    shading = ContactShading({1: ContactMap(texels, MAP_TEXEL_M, np.eye(4))}, [False, False], device)
    world_from_body = np.tile(np.eye(4), (count, 2, 1, 1))
    world_from_body[:, 1, 0, 3] = np.linspace(-0.2, 0.2, count)
    world_from_camera = np.diag([1.0, -1, -1, 1])
    world_from_camera[2, 3] = CAMERA_HEIGHT_M

    rgb = torch.randint(64, 200, (count, height, width, 3), generator=torch.Generator().manual_seed(0))
    depth = torch.full(rgb.shape[:3], CAMERA_HEIGHT_M, device=device)
    images = CameraImages(rgb.to(device, torch.uint8), depth, torch.zeros_like(depth, dtype=torch.int32))
    shading.cast_on(
        images, Views.from_poses(workload.intrinsics, world_from_camera, width, height, world_from_body)
    )
    floor_x = CAMERA_HEIGHT_M * (np.arange(width) - workload.intrinsics[0, 2]) / workload.intrinsics[0, 0]
    offsets = floor_x - world_from_body[:, 1, :1, 3]
    gains = torch.from_numpy(halves[(offsets > 0).astype(int)] / UNIT_GAIN)[:, None]
    is_clear_of_edge = torch.from_numpy(np.abs(offsets) > MAP_TEXEL_M)[:, None, :, None]
    return measure_max_error((images.rgb.cpu() - gains * rgb) / 255 * is_clear_of_edge, 0)
