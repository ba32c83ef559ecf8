"""The step of the splat stage that fills what the scan did not see."""

from collections.abc import Sequence

import numpy as np

from cuda_kernels.gaussians import Gaussians, concatenate
from cuda_kernels.tsdf import DepthView
from reconstruct.bodies.rigid_bodies import RigidBodies
from reconstruct.scans.views import get_view_color
from reconstruct.scene.splat_operations import select_splats
from reconstruct.splats.fill.coverage import Viewpoint
from reconstruct.splats.fill.room import fill_unseen
from reconstruct.splats.separation import SeparatedSplats


def make_fill(separated: SeparatedSplats, views: Sequence[DepthView], layout: RigidBodies) -> Gaussians:
    """Return the fill for a background that was trained on `views`."""
    viewpoints = []
    for view in (view for view in views if view.color is not None):
        color, intrinsics = get_view_color(view)
        viewpoints.append(Viewpoint(intrinsics, view.world_from_camera, color.shape))
    objects = np.reshape([body.scene_from_object[:3, 3] for body in layout.bodies], (-1, 3))
    background = select_splats(separated.splats, separated.owners == 0)
    return fill_unseen(background, viewpoints, layout.workspace.center(), objects)


def add_fill(separated: SeparatedSplats, fill: Gaussians) -> SeparatedSplats:
    """Return the splats as a camera sees them, with the fill in their background."""
    return separated.extend_background(concatenate([separated.splats, fill]))
