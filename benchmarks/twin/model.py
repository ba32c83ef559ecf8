"""The stand-in's MuJoCo model, in the table's frame. Every value here is hidden from simbridge."""

from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np
import open3d as o3d
import trimesh
from scipy.spatial.transform import Rotation

from reconstruct.assets.mesh_files import get_vertex_colors, read_link_meshes
from reconstruct.core.transforms import look_at, make_pose, rotation_about_z
from simbridge.demo import assets
from simbridge.demo.ray_casting import TexturedSurface, merge_surfaces
from simbridge.demo.tabletop import TABLE_SIZE_M, make_room, make_table
from simbridge.robots.model import PANDA

TARGET, TARGET_SIZE = "box", np.array([0.08, 0.05, 0.11])
# Each object's surfaces, its pose as scanned, and its mass.
OBJECTS = {
    TARGET: (assets.make_box(*TARGET_SIZE), make_pose(rotation_about_z(0.5), (0.03, -0.05, 0)), 0.22),
    "can": (assets.make_can(), make_pose(rotation_about_z(2.0), (0.06, 0.17, 0)), 0.3),
}
TABLE_FROM_BASE = make_pose(rotation_about_z(0.06), (-0.47, -0.04, 0))
TABLE_FRICTION, FINGER_FRICTION = 0.33, 0.7

JOINTS = [f"panda_joint{number}" for number in range(1, 8)]
STIFFNESS = np.array([2500.0, 2500, 2000, 2000, 600, 500, 300])
LAGS_S = np.array([0.045, 0.05, 0.04, 0.045, 0.03, 0.035, 0.03])  # Damping over stiffness.
JOINT_FRICTION = np.array([1.2, 1.5, 1.0, 1.2, 0.4, 0.3, 0.2])
GRAVITY_COMPENSATION = 0.97  # The fraction of the arm's weight that its controller cancels.
DELAY_S, TIME_STEP_S = 0.04, 1 / 600

FIELDS_OF_VIEW = {"fixed": 48.0, "wrist": 65.0, "scanner": 46.0}  # From top to bottom, in degrees.
MOUNTS = {
    "fixed": look_at((0.42, -0.52, 0.62), (-0.08, -0.02, 0.17)),
    "wrist": look_at((0.074, 0.003, -0.062), (0.0, 0.0, 0.075), up=(1.0, 0.0, 0.0)),
}
# Each camera's gains on light, and its gamma.
RESPONSES = {"fixed": ((0.85, 0.7, 0.55), 2.0), "wrist": ((0.7, 0.8, 1.0), 2.5), "scanner": ((1, 1, 1), 2.2)}

SCENERY, ROBOT, MARKER, SOLIDS = range(4)  # Groups of geoms.
TRIANGLES_PER_M2 = 9000
GL_FROM_CV = np.diag([1.0, -1.0, -1.0, 1.0])


def build_model() -> mujoco.MjModel:
    spec = mujoco.MjSpec()
    spec.compiler.degree = False
    spec.option.timestep, spec.option.impratio = TIME_STEP_S, 10
    spec.option.integrator, spec.option.cone = (
        mujoco.mjtIntegrator.mjINT_IMPLICITFAST,
        mujoco.mjtCone.mjCONE_ELLIPTIC,
    )
    spec.visual.quality.shadowsize, spec.visual.quality.offsamples = 768, 0
    spec.stat.extent, spec.visual.map.znear, spec.visual.map.zfar = 1.0, 0.01, 8.0
    spec.visual.headlight.ambient, spec.visual.headlight.diffuse = [0.55] * 3, [0] * 3
    spec.visual.headlight.specular = [0] * 3
    world, random = spec.worldbody, np.random.default_rng(7)
    world.add_light(
        pos=[-0.5, -0.6, 1.4],
        dir=[0.5, 0.6, -1.4],
        diffuse=[0.5] * 3,
        specular=[0.1] * 3,
        cutoff=40,
        exponent=0,
    )
    _add_textured_surfaces(spec, world, make_table(random) + make_room(random))
    half = [*np.divide(TABLE_SIZE_M, 2), 0.015]
    _add_collision_geom(
        world, TABLE_FRICTION, type=mujoco.mjtGeom.mjGEOM_BOX, size=half, pos=[0, 0, -half[2]]
    )
    for name, (surfaces, pose, mass) in OBJECTS.items():
        body = world.add_body(name=name, **to_mujoco_pose(pose))
        body.add_freejoint(name=name)
        _add_textured_surfaces(spec, body, surfaces)
        _add_collision_geom(
            body, TABLE_FRICTION, mass=mass, **_add_mesh(spec, merge_surfaces(surfaces).vertices)
        )
    marker = world.add_body(name="marker", mocap=True)
    _add_visual_geom(marker, MARKER, size=[0.012, 0, 0], rgba=[0.1, 0.9, 0.25, 1])
    mounts = {"fixed": world, "wrist": _add_robot(spec), "scanner": world}
    for name, body in mounts.items():
        body.add_camera(
            name=name, fovy=FIELDS_OF_VIEW[name], **to_mujoco_pose(MOUNTS.get(name, np.eye(4)) @ GL_FROM_CV)
        )
    return spec.compile()


def to_mujoco_pose(pose: np.ndarray) -> dict[str, np.ndarray]:
    return {"pos": pose[:3, 3], "quat": Rotation.from_matrix(pose[:3, :3]).as_quat(scalar_first=True)}


def _add_robot(spec: mujoco.MjSpec) -> Any:
    """Add the Panda, and return its end effector's body. Each link's URDF mass fills its convex hull."""
    tree = PANDA.tree
    bodies = {tree.base: spec.worldbody.add_body(name=tree.base, **to_mujoco_pose(TABLE_FROM_BASE))}
    for name, joint in tree.joints.items():
        body = bodies[joint.parent].add_body(
            name=joint.child, gravcomp=GRAVITY_COMPENSATION, **to_mujoco_pose(joint.parent_from_joint)
        )
        bodies[joint.child] = body
        if name in JOINTS:
            index = JOINTS.index(name)
            body.add_joint(
                name=name,
                axis=joint.axis,
                range=[joint.low, joint.high],
                armature=0.1,
                frictionloss=JOINT_FRICTION[index],
            )
            _add_servo(spec, name, STIFFNESS[index], LAGS_S[index], joint.max_effort)
        elif joint.kind == "prismatic":
            body.add_joint(
                name=name, type=mujoco.mjtJoint.mjJNT_SLIDE, axis=joint.axis, range=[0, 0.04], armature=0.3
            )
            _add_servo(spec, name, 6000, 0.02, PANDA.gripper.force)
    spec.add_equality(
        type=mujoco.mjtEq.mjEQ_JOINT,
        name1="panda_finger_joint1",
        name2="panda_finger_joint2",
        solref=[0.005, 1],
    )
    for link, body in bodies.items():
        for mesh in read_link_meshes(tree, link):
            _add_visual_geom(
                body,
                ROBOT,
                rgba=[*np.median(get_vertex_colors(mesh), axis=0), 1],
                **_add_mesh(spec, *_decimate(mesh)),
            )
        if hulls := read_link_meshes(tree, link, "collision") if link != tree.base else []:
            mass = float(tree.links[link].find("inertial/mass").get("value"))  # type: ignore[union-attr, arg-type]
            hull = _add_mesh(spec, np.vstack([mesh.vertices for mesh in hulls]))
            _add_collision_geom(body, FINGER_FRICTION, mass=mass, contype=2, conaffinity=1, condim=4, **hull)
    return bodies[PANDA.tool_link]


def _decimate(mesh: trimesh.Trimesh) -> tuple[np.ndarray, np.ndarray]:
    """Reduce a mesh's triangle count, which determines the time of rendering on the CPU."""
    whole = o3d.geometry.TriangleMesh(
        o3d.utility.Vector3dVector(np.array(mesh.vertices)), o3d.utility.Vector3iVector(np.array(mesh.faces))
    )
    fewer = whole.merge_close_vertices(1e-6).simplify_quadric_decimation(
        max(100, int(TRIANGLES_PER_M2 * mesh.area))
    )
    return np.asarray(fewer.vertices), np.asarray(fewer.triangles)


def _add_servo(spec: mujoco.MjSpec, joint: str, stiffness: float, lag: float, max_force: float) -> None:
    motor = spec.add_actuator(
        name=joint, target=joint, trntype=mujoco.mjtTrn.mjTRN_JOINT, forcerange=[-max_force, max_force]
    )
    motor.set_to_position(kp=stiffness, kv=stiffness * lag)


def _add_mesh(spec: mujoco.MjSpec, vertices: np.ndarray, faces: Any = (), texels: Any = ()) -> dict[str, Any]:
    name = f"mesh{len(spec.meshes)}"
    mesh = spec.add_mesh(
        name=name,
        uservert=vertices.ravel(),
        userface=np.ravel(faces).astype(int),
        usertexcoord=np.ravel(texels),
    )
    mesh.inertia = (
        mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL
        if len(faces)
        else mujoco.mjtMeshInertia.mjMESH_INERTIA_CONVEX
    )
    return {"type": mujoco.mjtGeom.mjGEOM_MESH, "meshname": name}


def _add_collision_geom(body: Any, friction: float, **shape: Any) -> None:
    body.add_geom(group=SOLIDS, friction=[friction, 0.005, 0.0001], solref=[0.006, 1], **shape)


def _add_visual_geom(body: Any, group: int, **shape: Any) -> None:
    body.add_geom(group=group, contype=0, conaffinity=0, density=0, **shape)


def _add_textured_surfaces(spec: mujoco.MjSpec, body: Any, surfaces: Sequence[TexturedSurface]) -> None:
    for surface in surfaces:
        name, (height, width) = f"picture{len(spec.textures)}", surface.texture.shape[:2]
        texture = spec.add_texture(
            name=name, type=mujoco.mjtTexture.mjTEXTURE_2D, width=width, height=height, nchannel=3
        )
        texture.data = (255 * surface.texture.clip(0, 1)).astype(np.uint8).tobytes()
        spec.add_material(name=name, specular=0.1).textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = name
        rows, columns = surface.grid.shape[:2]
        texels = np.dstack(np.meshgrid(np.linspace(0, 1, columns), np.linspace(0, 1, rows)))
        _add_visual_geom(
            body,
            SCENERY,
            material=name,
            **_add_mesh(spec, surface.grid.reshape(-1, 3), surface.triangulate(), texels),
        )
