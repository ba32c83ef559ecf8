"""Headers of pose logs, as robots and trackers write them."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from reconstruct.core.errors import InputError
from reconstruct.scans.listing import FrameEntry
from reconstruct.scans.pose_logs import assign_logged_poses

POSITIONS = np.random.default_rng(0).uniform(-1, 1, (6, 3))
TURNS = Rotation.random(6, rng=0)
XYZW, WXYZ = TURNS.as_quat(), TURNS.as_quat(scalar_first=True)


def read_poses(tmp_path, header, scale, rotations):
    separator = "," if "," in header else " "
    rows = np.column_stack([np.arange(6), scale * POSITIONS, rotations])
    np.savetxt(tmp_path / "poses.csv", rows, delimiter=separator, header=header, comments="")
    entries = [FrameEntry(None, None, None, None, tmp_path, number) for number in range(6)]
    return np.array([entry.pose for entry in assign_logged_poses(entries, tmp_path / "poses.csv")])


@pytest.mark.parametrize(
    ("header", "scale", "rotations"),
    [
        ("frame,x (m),y (m),z (m),qx,qy,qz,qw", 1, XYZW),
        ("frame X [mm] Y [mm] Z [mm] qw qx qy qz", 1000, WXYZ),
        ("frame,x,y,z,q0,q1,q2,q3", 1, WXYZ),
        ("frame,x_cm,y_cm,z_cm,q1,q2,q3,q0", 100, XYZW),
        ("frame,x,y,z,rx,ry,rz,rw", 1, XYZW),
        ("frame,x,y,z,rx (deg),ry (deg),rz (deg)", 1, TURNS.as_rotvec(degrees=True)),
        ("frame,x,y,z,roll,pitch,yaw", 1, TURNS.as_euler("xyz")),
        ("Run 2 of 3\nframe,x,y,z,Roll,Pitch,Yaw", 1, TURNS.as_euler("xyz", degrees=True)),
        ("#timestamp [ns],p_RS_R_x [m],p_RS_R_y [m],p_RS_R_z [m],q_RS_w,q_RS_x,q_RS_y,q_RS_z", 1, WXYZ),
    ],
)
def test_headings_give_the_units_and_the_order_of_the_rotation(tmp_path, header, scale, rotations):
    poses = read_poses(tmp_path, header, scale, rotations)
    assert poses[:, :3, 3] == pytest.approx(POSITIONS)
    assert poses[:, :3, :3] == pytest.approx(TURNS.as_matrix())


def test_a_quaternion_whose_order_is_open_is_refused_with_the_headings(tmp_path):
    with pytest.raises(InputError, match=r"frame, x, y, z, q1, q2, q3, q4.*scalar part"):
        read_poses(tmp_path, "frame,x,y,z,q1,q2,q3,q4", 1, WXYZ)
