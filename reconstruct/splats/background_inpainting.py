"""Inpaint, with texture, everything that moving the objects will reveal behind and beneath them."""

from collections.abc import Sequence

import numpy as np

from cuda_kernels.gaussians import concatenate
from reconstruct.core.surface_points import SurfacePoints
from reconstruct.scene.splat_operations import select_splats
from reconstruct.splats.occlusion import Occlusion, ScanCamera
from reconstruct.splats.separation import SeparatedSplats
from reconstruct.splats.support_inpainting import inpaint_support
from reconstruct.splats.wall_inpainting import inpaint_walls

SAME_LEVEL_VOXELS = 2.0


def inpaint_background(
    separated: SeparatedSplats, bodies: Sequence[SurfacePoints], cameras: Sequence[ScanCamera], voxel: float
) -> SeparatedSplats:
    """Replace the smooth patches under the objects by textured ones, and fill the holes behind the objects.

    It copies the sharpness that training has reached, so it is the last step that changes the background.
    The result freezes the background, and a few more steps can then fit the objects' edges to it.
    Only the surfaces under `bodies` are patched, but every splat with an owner hides what is behind it.
    """
    if not separated.owners.any():
        return separated
    splats = select_splats(separated.splats.to("cpu"), ~separated.inpainted)
    owners = separated.owners[~separated.inpainted]
    occlusion = Occlusion(splats, owners, cameras)
    # No photo constrained the splats that the objects hid, so they are as often haze as surface.
    kept = (owners > 0) | splats.is_inferred().numpy()
    kept[~kept] = ~occlusion.count_sightings(splats.means.numpy()[~kept]).hidden
    patches = []
    for group in group_by_surface(bodies, voxel):
        owner = group[0].supporting_body
        rows = kept & (owners == owner)
        carrier = bodies[owner - 1] if owner else None
        replaced, patch = inpaint_support(select_splats(splats, rows), group, occlusion, voxel, carrier)
        kept[rows] = ~replaced
        patches.append((patch, owner))
    background = [
        select_splats(splats, kept & (owners == 0)),
        *(part for part, owner in patches if not owner),
    ]
    patches.append((inpaint_walls(concatenate(background), occlusion), 0))
    joined = concatenate([select_splats(splats, kept), *(patch for patch, _ in patches)])
    owners = np.concatenate([owners[kept], *(np.full(len(patch), owner) for patch, owner in patches)])
    inpainted = np.arange(len(joined)) >= kept.sum()
    frozen = np.pad(separated.frozen[~separated.inpainted][kept], (0, inpainted.sum()))
    return SeparatedSplats(
        joined.to(separated.splats.device),
        owners,
        frozen | inpainted | (owners == 0),
        inpainted,
        separated.appearances,
    )


def group_by_surface(bodies: Sequence[SurfacePoints], voxel: float) -> list[list[SurfacePoints]]:
    """Group the bodies that stand at the same height on the same body."""
    groups: list[list[SurfacePoints]] = []
    for body in sorted(bodies, key=lambda body: (body.supporting_body, body.base_height)):
        first = groups[-1][0] if groups else None
        is_shared = first is not None and first.supporting_body == body.supporting_body
        if first and is_shared and body.base_height - first.base_height < SAME_LEVEL_VOXELS * voxel:
            groups[-1].append(body)
        else:
            groups.append([body])
    return groups
