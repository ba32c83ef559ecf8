"""Build the MuJoCo model of a workspace, in the table's frame."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import mujoco
import numpy as np
import open3d as o3d
from scipy.spatial.transform import Rotation

from benchmarks.twin.workspace import Item, Lighting, Workspace
from reconstruct.assets.mesh_files import get_vertex_colors, read_link_meshes
from simbridge.demo.ray_casting import TexturedSurface
from simbridge.demo.tabletop import TABLE_SIZE_M
from simbridge.rendering.robot_meshes import get_visual_tree
from simbridge.robots.model import PANDA

JOINTS = [f"panda_joint{number}" for number in range(1, 8)]
TIME_STEP_S = 1 / 600

SCENERY, ROBOT, SOLIDS = range(3)  # Groups of geoms.
TRIANGLES_PER_M2, MIN_PART_TRIANGLES = 9000, 100
GL_FROM_CV = np.diag([1.0, -1.0, -1.0, 1.0])

# MuJoCo computes light at vertices, so a large face is divided into cells this wide, or into the most cells.
CELL_WIDTH_M, MAX_CELLS = 0.15, 6


def build_model(workspace: Workspace) -> mujoco.MjModel:
    spec = mujoco.MjSpec()
    spec.compiler.degree = False
    spec.option.timestep, spec.option.impratio = TIME_STEP_S, 10
    spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    spec.option.cone = mujoco.mjtCone.mjCONE_ELLIPTIC
    spec.option.enableflags |= mujoco.mjtEnableBit.mjENBL_SLEEP  # Resting objects then take no time.
    spec.stat.extent, spec.visual.map.znear, spec.visual.map.zfar = 1.0, 0.01, 8.0
    _add_lights(spec, workspace.lighting)
    world = spec.worldbody
    _add_textured_surfaces(spec, world, [_subdivide(surface) for surface in workspace.scenery])
    half = [*np.divide(TABLE_SIZE_M, 2), 0.015]
    _add_collision_geom(
        world, workspace.table_friction, type=mujoco.mjtGeom.mjGEOM_BOX, size=half, pos=[0, 0, -half[2]]
    )
    for name, item in workspace.items.items():
        _add_item(spec, name, item, workspace.table_friction)
    hand = _add_robot(spec, workspace)
    for name, camera in workspace.cameras.items():
        pose = to_mujoco_pose(camera.mount_from_camera @ GL_FROM_CV)
        (hand if name == "wrist" else world).add_camera(name=name, fovy=camera.field_of_view, **pose)
    return spec.compile()


def to_mujoco_pose(pose: np.ndarray) -> dict[str, np.ndarray]:
    return {"pos": pose[:3, 3], "quat": Rotation.from_matrix(pose[:3, :3]).as_quat(scalar_first=True)}


def _add_lights(spec: mujoco.MjSpec, lighting: Lighting) -> None:
    spec.visual.quality.shadowsize, spec.visual.quality.offsamples = 768, 0
    spec.visual.map.shadowscale = 0.35  # The shadow map covers this share of the lamp's cone.
    headlight = spec.visual.headlight
    headlight.ambient, headlight.diffuse, headlight.specular = [lighting.ambient] * 3, [0] * 3, [0] * 3
    spec.worldbody.add_light(
        pos=lighting.lamp_position,
        dir=np.array([-0.1, 0, 0]) - lighting.lamp_position,
        diffuse=lighting.lamp_color,
        specular=[0.1] * 3,
        cutoff=80,
        exponent=1.5,
    )
    spec.worldbody.add_light(
        type=mujoco.mjtLightType.mjLIGHT_DIRECTIONAL,
        dir=lighting.window_direction,
        diffuse=lighting.window_color,
        specular=[0] * 3,
        castshadow=False,
    )


def _subdivide(face: TexturedSurface) -> TexturedSurface:
    """Divide a rectangle into cells."""
    (corner, right), (below, _) = face.grid
    sides = np.linalg.norm([below - corner, right - corner], axis=1)
    rows, columns = np.ceil(sides / CELL_WIDTH_M).clip(max=MAX_CELLS).astype(int) + 1
    edges = np.linspace(face.grid[0], face.grid[1], rows)
    return TexturedSurface(np.linspace(edges[:, 0], edges[:, 1], columns, axis=1), face.texture)


def _add_item(spec: mujoco.MjSpec, name: str, item: Item, friction: float) -> None:
    body = spec.worldbody.add_body(name=name, **to_mujoco_pose(item.pose))
    body.add_freejoint(name=name)
    _add_textured_surfaces(spec, body, item.surfaces)
    volumes = np.prod([solid.size for solid in item.solids], axis=1)
    for solid, mass in zip(item.solids, item.mass * volumes / volumes.sum(), strict=True):
        x, y, z = np.divide(solid.size, 2)
        shapes = {
            "box": {"type": mujoco.mjtGeom.mjGEOM_BOX, "size": [x, y, z]},
            "cylinder": {"type": mujoco.mjtGeom.mjGEOM_CYLINDER, "size": [x, z, 0]},
        }
        _add_collision_geom(body, friction, mass=mass, pos=[0, 0, solid.bottom + z], **shapes[solid.kind])


def _add_robot(spec: mujoco.MjSpec, workspace: Workspace) -> Any:
    """Add the Panda, and return its end effector's body. Each link's URDF mass fills its convex hull."""
    tree, motors = PANDA.tree, workspace.motors
    bodies = {tree.base: spec.worldbody.add_body(name=tree.base, **to_mujoco_pose(workspace.table_from_base))}
    for name, joint in tree.joints.items():
        body = bodies[joint.parent].add_body(
            name=joint.child, gravcomp=motors.gravity_compensation, **to_mujoco_pose(joint.parent_from_joint)
        )
        bodies[joint.child] = body
        if name in JOINTS:
            index = JOINTS.index(name)
            body.add_joint(
                name=name,
                axis=joint.axis,
                range=[joint.low, joint.high],
                armature=0.1,
                frictionloss=motors.friction[index],
            )
            _add_servo(spec, name, motors.stiffness[index], motors.lags[index], joint.max_effort)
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
        for color, vertices, faces in _read_visual_parts(link):
            rgba = [*workspace.robot_tint * color, 1]
            _add_visual_geom(body, ROBOT, rgba=rgba, **_add_mesh(spec, vertices, faces))
        if hulls := read_link_meshes(tree, link, "collision") if link != tree.base else []:
            mass = float(tree.links[link].find("inertial/mass").get("value"))  # type: ignore[union-attr, arg-type]
            hull = _add_mesh(spec, np.vstack([mesh.vertices for mesh in hulls]))
            _add_collision_geom(
                body, workspace.finger_friction, mass=mass, contype=2, conaffinity=1, condim=4, **hull
            )
    return bodies[PANDA.tool_link]


@cache
def _read_visual_parts(link: str) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Return the color, vertices and faces of each part of a link of the real Panda.

    The parts are decimated, because their triangle count determines the time of rendering on the CPU.
    """
    tree, parts = get_visual_tree(PANDA), []
    for mesh in read_link_meshes(tree, link) if link in tree.links else []:
        vertices = o3d.utility.Vector3dVector(np.array(mesh.vertices))
        whole = o3d.geometry.TriangleMesh(vertices, o3d.utility.Vector3iVector(np.array(mesh.faces)))
        count = max(MIN_PART_TRIANGLES, int(TRIANGLES_PER_M2 * mesh.area))
        fewer = whole.merge_close_vertices(1e-6).simplify_quadric_decimation(count)
        color = np.median(get_vertex_colors(mesh), axis=0)
        parts.append((color, np.asarray(fewer.vertices), np.asarray(fewer.triangles)))
    return parts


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
