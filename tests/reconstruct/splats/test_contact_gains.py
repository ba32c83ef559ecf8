from dataclasses import replace

import numpy as np

from cuda_kernels.tsdf import DepthView
from reconstruct.splats.background_inpainting import inpaint_background
from reconstruct.splats.contact_shading import bake_contacts, estimate_contacts, render_contact_gains
from reconstruct.splats.stains import find_stains
from tests.reconstruct.splats.textured_room import CAMERAS, VOXEL, draw, make_box, make_room, scan_room

BOXES = [make_box((x, -0.03, 0), (0.04, 0.04, 0.04)) for x in (-0.06, 0.01)]


def paint_shadows(points):
    gaps = np.array([box.footprint_distances(points[:, :2], 1.0) for box in BOXES])
    return np.prod(1 - np.exp(-gaps / 0.012)[..., None] * (0.3, 0.4, 0.5), axis=0) * (0.7, 0.6, 0.5)


def test_the_maps_of_two_neighbors_restore_the_shadows_that_inpainting_removes():
    scanned, views = scan_room(make_room(paint_shadows), BOXES), []
    for camera, exposure in zip(CAMERAS, (1.0, 0.9, 1.1), strict=True):
        color, _, depth = draw(scanned.splats, camera)
        photo = np.rint(255 * (exposure * color).clip(0, 1)).astype(np.uint8)
        views.append(DepthView(depth, camera.intrinsics, camera.world_from_camera, depth > 0, photo))
    clean = inpaint_background(scanned, BOXES, CAMERAS, VOXEL)
    clean = replace(clean, contacts=estimate_contacts(clean, BOXES, views, VOXEL))
    assert set(clean.contacts) == {1, 2}

    plain = draw(clean.splats, CAMERAS[0])[0]
    baked = bake_contacts(clean.splats, clean.owners, clean.contacts, np.tile(np.eye(4), (3, 1, 1)))
    images = plain, plain * render_contact_gains(clean, views[0]), draw(baked, CAMERAS[0])[0]
    without, *restored = (np.square(image - views[0].color / 255).mean() for image in images)
    assert max(restored) < 0.25 * without


def test_a_surface_that_brightens_toward_its_rim_keeps_its_shading():
    radii = np.hypot(*(np.indices((140, 140)) - 70))
    image = np.dstack([np.where(radii < 48, 0.55 + 0.1 * (radii / 48) ** 2, 0.5)] * 3).astype(np.float32)
    hole = radii < 20
    stains = find_stains(image, ~hole, hole, (radii - 20) / 30, 30, 1)
    assert np.abs(stains.tints[(radii > 42) & (radii < 48)]).mean() < 0.06  # The rim is 0.14 above the floor.


def test_a_patch_of_sunlight_beside_an_object_is_no_stain_and_a_shadow_is():
    rows, columns = np.indices((140, 140)) - 70
    radii = np.hypot(rows, columns)
    image = np.dstack([0.5 + 0.3 * np.sign(columns) * (radii < 42)] * 3).astype(np.float32)
    stains = find_stains(image, radii >= 20, radii < 20, (radii - 20) / 30, 30, 1)
    assert stains.strong[70, 38] and not stains.strong[70, 102] and not stains.tints[70, 102].any()
