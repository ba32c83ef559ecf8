from contextlib import closing

import numpy as np
import pytest

from reconstruct.core.transforms import make_pose, rotation_about_z
from reconstruct.physics.bodies import read_object_poses
from reconstruct.physics.bullet import NO_BODY, Client


@pytest.fixture
def client():
    with closing(Client.connect()) as client:
        client.reset(gravity=10.0, time_step=1 / 240)
        yield client


def test_contacts_and_ray_hits_name_their_fields(client):
    floor = client.add_body(0, client.create_box(np.array([1, 1, 0.5])), pose=make_pose(None, (0, 0, -0.5)))
    cube = client.add_body(2.0, client.create_box(np.full(3, 0.1)), pose=make_pose(None, (0, 0, 0.15)))
    gap = client.find_closest_points(cube, floor, 0.1)[0]
    assert (gap.body, gap.other_body) == (cube, floor)
    assert (gap.distance, gap.position[2], gap.other_position[2]) == pytest.approx((0.05, 0.05, 0), abs=1e-3)
    for _ in range(240):
        client.step()
    contacts = client.get_contacts(cube)
    assert sum(contact.force * contact.normal[2] for contact in contacts) == pytest.approx(20, rel=0.01)
    starts, ends = np.array([(0, 0, 1), (5, 0, 1)]), np.array([(0, 0, -1), (5, 0, -1)])
    hit, miss = client.cast_rays(starts, ends)
    assert (hit.body, miss.body, hit.position[2]) == (cube, NO_BODY, pytest.approx(0.2, abs=1e-3))
    assert client.cast_rays(starts, ends, static_only=True)[0].body == floor


def test_an_objects_pose_is_that_of_its_own_frame_and_not_of_its_center_of_mass(client):
    pose, inertial_frame = (
        make_pose(rotation_about_z(1.0), (0.1, 0.2, 0.3)),
        make_pose(rotation_about_z(0.4), (0.03, 0, 0.01)),
    )
    body = client.add_body(1.0, client.create_box(np.full(3, 0.1)), pose=pose, inertial_frame=inertial_frame)
    assert client.get_pose(body) == pytest.approx(pose @ inertial_frame)
    assert read_object_poses(client, {"box": body})["box"] == pytest.approx(pose)
