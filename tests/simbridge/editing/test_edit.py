import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import trimesh

import simbridge
from reconstruct.bodies.mass_prior import estimate_mass
from reconstruct.core.transforms import look_at
from reconstruct.physics.bullet import Client
from reconstruct.runtime.atomic_output import RECEIPT_NAME, Receipt, list_output_files
from reconstruct.scene.reader import read_manifest
from reconstruct.scene.splat_ply import read_ply
from reconstruct.scene.urdf import read_urdf
from reconstruct.splats.presets import QUALITY_PRESETS, QualityPreset
from simbridge.cli.scene_summary import summarize_scene
from simbridge.editing.draft import revise_scene
from tests.reconstruct import stages
from tests.simbridge.cli.commands import refusal, run
from tests.simbridge.models import link, write_arm, write_chest, write_urdf
from tests.simbridge.scenes import BLUE, INTRINSICS, RED, Thing, block, write_scene

THINGS = {
    "object_1": Thing(block(0.06, 0.04, 0.08), (-0.08, 0)),
    "object_2": Thing(block(0.04, 0.04, 0.04), (-0.03, 0), color=BLUE),
}


@pytest.fixture
def scene(tmp_path):
    return write_scene(tmp_path / "scene", THINGS)


def edit(scene, text):
    (file := scene.parent / "corrections.toml").write_text(text, encoding="utf-8")
    manifest = simbridge.edit(scene, file).manifest
    assert manifest == read_manifest(scene)
    return {entry.name: entry for entry in manifest.objects}


def render_from_above(scene):
    return simbridge.load_scene(scene).render(
        INTRINSICS, look_at((0, 0, 0.6), (0, 0, 0), (0, 1, 0)), 160, 120
    )


def read_files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name[0] != "."}


def test_names_and_measured_values_reach_the_files_and_a_second_run_changes_nothing(scene):
    (scene / "notes.txt").write_text("mine")
    before, splats = read_manifest(scene).objects[0], (scene / "background/splats.ply").read_bytes()
    text = '\ufeff[objects.object_1]\r\nname = "tasse à café"\r\nmass = 0.3\r\nfriction = 1\r\n'
    text += "[supports.table]\r\nfriction = 0.4"
    cup = edit(scene, text)["tasse à café"]
    assert (cup.mass.value, cup.mass.source, cup.friction.source) == (0.3, "measured", "measured")
    assert cup.inertia.value == pytest.approx(np.multiply(before.inertia.value, 0.3 / before.mass.value))
    assert read_manifest(scene).supports[0].friction.value == 0.4
    with closing(Client.connect()) as client:
        assert client.get_dynamics(client.load_urdf(scene / cup.urdf, np.eye(4), fixed=False))[:2] == (0.3, 1)
    assert (scene / "background/splats.ply").read_bytes() == splats and (
        scene / "notes.txt"
    ).read_text() == "mine"
    assert "tasse à café" in (scene / "report.html").read_text() and not (scene / "objects/object_1").exists()
    first = read_files(scene)
    edit(scene, text)
    assert read_files(scene) == first


@pytest.mark.slow
def test_a_file_can_be_extended_after_it_was_applied(scene):
    trim = '[[split]]\nobject = "object_1"\nnames = ["object_1", "junk"]\n[objects.junk]\ndrop = true\n'
    edit(scene, trim + '[objects.object_2]\nname = "cube"')
    objects = edit(scene, trim + '[objects.object_2]\nname = "Cube"\nmass = 2')
    assert objects["object_1"].size[2] == pytest.approx(0.04, abs=1e-5) and objects["Cube"].mass.value == 2
    assert list(edit(scene, trim + "[objects.object_2]\ndrop = true")) == ["object_1"]


@pytest.mark.slow
def test_the_same_arm_from_another_file_keeps_its_place(scene):
    shutil.copy(write_arm(scene.parent), scene.parent / "other.toml")
    edit(scene, '[robot]\ndescription = "arm.toml"\nposition = [-0.45, 0.01]\nyaw_degrees = 5')
    before = read_manifest(scene).robot
    edit(scene, '[robot]\ndescription = "other.toml"')
    assert before.source == "measured" and read_manifest(scene).robot == before.model_copy(
        update={"model": "other"}
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mass", "warning"), [(8, "than that of lead"), (0.0002, "than that of air"), (1, "")]
)
def test_an_unlikely_density_is_warned_of_and_still_applied(scene, caplog, mass, warning):
    assert edit(scene, f"[objects.object_1]\nmass = {mass}")["object_1"].mass.value == mass
    assert ("density" in caplog.text) == bool(warning)
    assert warning in caplog.text


@pytest.mark.slow
def test_added_shapes_get_the_prior_and_its_range_survives_a_split_and_a_merge(scene):
    block(0.3, 0.2, 0.2)[0].export(scene.parent / "case.obj")
    write_urdf(scene.parent / "case.urdf", link("case", (0.3, 0.2, 0.2)))
    text = '[[add]]\nname = "a"\nmesh = "case.obj"\nposition = [0.25, 0.2]\n'
    added = edit(scene, text + '[[add]]\nname = "b"\nurdf = "case.urdf"\nposition = [0.25, -0.2]')
    expected = estimate_mass(block(0.3, 0.2, 0.2)[0])
    for name in "ab":
        assert [added[name].mass.value, *added[name].mass.range] == pytest.approx(
            [expected.mass, *expected.range], rel=1e-3
        )
    lid = edit(scene, '[[split]]\nobject = "a"\nnames = ["tub", "lid"]\nat = 0.15')["lid"]
    assert lid.mass.range == pytest.approx(np.divide(expected.range, 4), rel=1e-3)
    whole = edit(scene, '[[merge]]\nobjects = ["tub", "lid"]\nname = "whole"')["whole"]
    assert whole.mass.range == pytest.approx(expected.range, rel=1e-3)
    assert edit(scene, "[objects.whole]\nmass = 0.5")["whole"].mass.range is None


@pytest.mark.slow
def test_the_summary_gives_each_mass_with_its_source(tmp_path):
    things = THINGS | {"object_1": replace(THINGS["object_1"], mass_range=(0.036, 0.26))}
    scene = write_scene(tmp_path / "scene", things)
    (file := tmp_path / "corrections.toml").write_text("[objects.object_2]\nmass = 0.125")
    printed = summarize_scene(scene, simbridge.edit(scene, file).manifest)
    assert "8.0 cm, 96 g (assumed, 36 to 260 g)" in printed
    assert "4.0 cm, 125 g (measured)" in printed


@pytest.mark.slow
def test_a_urdf_without_joints_keeps_its_own_physical_values(scene):
    inertia = '<inertia ixx="1e-4" iyy="2e-4" izz="2e-4" ixy="0" ixz="0" iyz="0"/>'
    own = f'<inertial><origin xyz="0.02 0 -0.01"/><mass value="0.7"/>{inertia}</inertial>'
    own += '<contact><lateral_friction value="0.1"/></contact></link>'
    write_urdf(scene.parent / "a.urdf", link("a", (0.1, 0.06, 0.04)).replace("</link>", own))
    added = edit(scene, '[[add]]\nname = "a"\nurdf = "a.urdf"\nposition = [0.2, 0]')["a"]
    assert (added.kind, added.mass.value, added.friction.value) == ("rigid", 0.7, 0.1)
    assert added.center_of_mass.value == pytest.approx((0.02, 0, 0.01))


def test_a_merged_object_has_the_mass_and_the_splats_of_both(scene):
    before, parts = render_from_above(scene), read_manifest(scene).objects
    (whole,) = edit(scene, '[[merge]]\nobjects = ["object_1", "object_2"]\nname = "step"').values()
    true = trimesh.util.concatenate(
        [*block(0.06, 0.04, 0.08, (-0.02, 0, 0)), *block(0.04, 0.04, 0.04, (0.03, 0, 0))]
    )
    assert whole.size == pytest.approx((0.1, 0.04, 0.08), abs=1e-5)
    assert whole.mass.value == pytest.approx(sum(part.mass.value for part in parts))
    assert whole.inertia.value == pytest.approx(500 * true.moment_inertia, abs=1e-9)
    assert np.mean(render_from_above(scene).ids == np.minimum(before.ids, 1)) > 0.999


@pytest.mark.slow
def test_a_split_object_becomes_two_closed_ones_that_stay_stacked(scene):
    objects = edit(scene, '[[split]]\nobject = "object_1"\nnames = ["jar", "lid"]\nat = 0.06')
    assert [objects[name].size[2] for name in ("jar", "lid")] == pytest.approx([0.06, 0.02], abs=1e-5)
    assert objects["lid"].scene_from_object[2][3] == pytest.approx(0.06, abs=5e-4)
    assert all(trimesh.load(scene / objects[name].mesh).is_volume for name in ("jar", "lid"))
    edit(scene, "[objects.lid]\ndrop = true")
    view = render_from_above(scene)
    assert view.depth[60, 50] == pytest.approx(0.54, abs=0.002) and view.rgb[60, 50] / 255 == pytest.approx(
        RED, abs=0.05
    )


@pytest.mark.slow
def test_a_fixed_object_is_seen_and_felt_as_background_until_it_is_freed(scene):
    before = render_from_above(scene)
    assert list(edit(scene, "[objects.object_1]\nfixed = true")) == ["object_2"]
    after = render_from_above(scene)
    assert (
        np.abs(after.rgb.astype(int) - before.rgb)[before.ids == 1].mean() < 3
        and np.mean(after.ids[before.ids == 1] == 0) > 0.98
    )
    with closing(Client.connect()) as client:
        simbridge.load_scene(scene).add_to(client.id)
        (hit,) = client.cast_rays(np.array([(-0.08, 0, 1)]), np.array([(-0.08, 0, -1)]))
        assert hit.position[2] == pytest.approx(0.08, abs=0.002) and client.get_dynamics(hit.body).mass == 0
    assert set(edit(scene, "[objects.object_1]\nfixed = false")) == set(THINGS)


@pytest.mark.slow
def test_a_mesh_is_added_in_its_colours_and_a_ball_lands_in_it(scene):
    outer, inner = block(80, 80, 80, (5000,) * 3), block(62, 62, 80, (5000, 5000, 5009))
    cup = trimesh.boolean.difference(outer + inner)
    cup.visual.vertex_colors = (20, 220, 40)
    cup.export(scene.parent / "cup.ply")
    trimesh.creation.icosphere(2, 0.015).export(scene.parent / "ball.stl")
    cup_text = '[[add]]\nname = "cup"\nmesh = "cup.ply"\nscale = 0.001\nposition = [0.1, 0]\n'
    objects = edit(scene, cup_text + '[[add]]\nname = "ball"\nmesh = "ball.stl"\nposition = [0.1, 0, 0.1]')
    assert objects["cup"].size == pytest.approx((0.08, 0.08, 0.08), abs=1e-3)
    assert np.array(objects["ball"].scene_from_object)[:3, 3] == pytest.approx((0.1, 0, 0.02), abs=0.025)
    view = render_from_above(scene)
    assert np.median(view.rgb[view.ids == 3], axis=0).argmax() == 1


@pytest.mark.slow
def test_a_large_scanned_mesh_is_simplified_and_keeps_its_shape_and_colours(scene):
    """It has a small hole on top and no underside, as a scanner leaves it."""
    ball = trimesh.creation.uv_sphere(0.04, count=(170, 220))
    ball.update_faces((ball.triangles_center[:, 2] > -0.03) & (ball.triangles_center[:, 2] < 0.0398))
    ball.remove_unreferenced_vertices()
    ball.visual.vertex_colors = np.where(ball.vertices[:, :1] > 0, (255, 0, 0, 255), (0, 0, 255, 255))
    ball.export(scene.parent / "ball.ply")
    entry = edit(scene, '[[add]]\nname = "ball"\nmesh = "ball.ply"\nposition = [0.15, 0]')["ball"]
    stored = trimesh.load_mesh(scene / entry.mesh)
    assert len(stored.faces) <= 30_000 and stored.volume == pytest.approx(ball.convex_hull.volume, rel=0.01)
    splats = read_ply(scene / entry.splats)
    is_red = (splats.sh_dc[:, 0] > splats.sh_dc[:, 2]).numpy()
    assert np.mean(is_red == (splats.means[:, 0].numpy() > 0)) > 0.95


@pytest.mark.slow
def test_a_urdf_is_scaled_with_its_joints(scene):
    write_chest(scene.parent)
    entry = edit(scene, '[[add]]\nname = "chest"\nurdf = "chest.urdf"\nposition = [0.2, 0]\nscale = 0.5')[
        "chest"
    ]
    slide = read_urdf(scene / entry.urdf).joints["slide"]
    assert entry.size == pytest.approx((0.05, 0.05, 0.041), abs=1e-4)
    assert (slide.high, slide.parent_from_joint[2, 3]) == pytest.approx((0.04, 0.03))


@pytest.mark.slow
def test_an_edit_during_another_is_refused_untouched_and_can_be_repeated(scene):
    with revise_scene(scene) as first:
        first.put(first.require_entry("object_1").model_copy(update={"friction_anchor": True}))
        (scene / RECEIPT_NAME).write_bytes(receipt := Receipt("scene", frozenset(["scene.json"])).to_bytes())
        with pytest.raises(simbridge.InputError, match="Another run is writing"):
            edit(scene, "objects.object_2.mass = 0.1")
        assert (scene / RECEIPT_NAME).read_bytes() == receipt
        (scene / RECEIPT_NAME).write_bytes(Receipt("scene", frozenset(list_output_files(scene))).to_bytes())
    objects = edit(scene, "objects.object_2.mass = 0.1")
    assert objects["object_1"].friction_anchor and objects["object_2"].mass.value == 0.1


@pytest.mark.slow
def test_an_object_with_joints_is_drawn_where_its_joints_are(scene, open_env):
    write_chest(scene.parent)
    text = '[[add]]\nname = "chest"\nurdf = "chest.urdf"\nposition = [0.08, 0.1]\n'
    text += "fixed = true\njoints = {slide = 0.07}"
    chest = edit(scene, text)["chest"]
    view = render_from_above(scene)
    assert (chest.kind, chest.anchored, view.ids.max()) == ("articulated", True, 3)
    assert (
        view.depth[22, [100, 140]] == pytest.approx([0.54, 0.518], abs=0.003)
        and (view.ids[22, [100, 140]] == 3).all()
    )
    env = open_env(scene, "reach", observations=["rgb_fixed"])
    env.reset(seed=0)
    assert env.snapshot().scene_from_body[4, 0, 3] == pytest.approx(0.15, abs=1e-3)
    env.world.client.reset_joints(env.world.objects[2], [0], [0.0])
    assert env.snapshot().scene_from_body[4, 0, 3] == pytest.approx(0.08, abs=1e-3)
    with pytest.raises(simbridge.InputError, match="anchored"):
        simbridge.make_env(scene, "push", "chest")


@pytest.mark.slow
def test_an_object_is_added_from_a_scan_of_its_own(scene, monkeypatch, without_sam):
    monkeypatch.setitem(
        QUALITY_PRESETS, "draft", QualityPreset(steps=10, max_splats=8000, longest_side=160, sh_degree=0)
    )
    stages.write_scan(
        scene.parent / "own", [*stages.table(), stages.block((0.1, 0.07, 0.06))], stages.orbit(10), 0.9
    )
    added = edit(scene, '[[add]]\nname = "carton"\nscan = "own"\nposition = [0.1, 0.1]\nyaw_degrees = 90')[
        "carton"
    ]
    assert added.size == pytest.approx((0.1, 0.07, 0.06), abs=0.003)
    assert (
        pytest.approx(np.array([(0, 1, 0), (0.1, 0.1, 0)]), abs=0.01)
        == np.array(added.scene_from_object)[:3, [0, 3]].T
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[objects.object_3]\nmass = 1", "Unknown object 'object_3'"),
        ("[objects.object_1]\nmas = 1", "Did you mean 'mass'"),
        ("[object.object_1]", "Did you mean 'objects'"),
        ("[objects.object_1]\nmass = -1", "objects.object_1.mass is -1"),
        ('[objects.object_1]\nmass = "300 g"', "mass is '300 g'"),
        ('[objects.object_1]\nname = "../up"', "a name is"),
        ('[objects.object_1]\nname = "Object_2"', "already an object"),
        ("[objects.object_1]\nposition = [-0.03, 0]", "mm inside"),
        ('[[split]]\nobject = "object_1"\nnames = ["a", "b"]\nat = 3', "spans 0.000 to 0.080"),
        ('[[add]]\nname = "a"\nposition = [0, 0]', "one of mesh, urdf and scan"),
        (
            '[objects.object_2]\ndrop = true\n[[add]]\nname = "a"\nmesh = "lost.obj"\nposition = [0, 0]',
            "lost.obj",
        ),
        ('[[add]]\nname = "a"\nmesh = "corrections.toml"\nposition = [0, 0]', "cannot be read as a mesh"),
        ('[robot]\ndescription = "ur5"', "Unknown robot"),
        ("[objects.object_1]\nposition = [3, 3]", "would fall"),
        ("[robot]\nposition = [-0.08, 0]", "base would be inside"),
        ('[objects.object_1]\nname = "object_2"\n[objects.object_2]\ndrop = true', "Use two files"),
        ("[objects.object_1]\nmass = 300", "300 g is 0.3"),
        ("mass: 3", "not valid TOML"),
    ],
)
def test_a_wrong_correction_is_refused_and_changes_nothing(scene, text, message):
    before = read_files(scene)
    with pytest.raises(simbridge.InputError, match=message):
        edit(scene, text)
    assert read_files(scene) == before


@pytest.mark.slow
def test_the_command_can_leave_the_scene_alone_and_refuses_what_is_none(scene):
    (scene.parent / "robot.toml").write_text("[robot]\nposition = [0, -0.5]\nyaw_degrees = 90")
    before, result = read_files(scene), run("edit", "scene", "robot.toml", "-o", "copy", cwd=scene.parent)
    assert result.returncode == 0 and "Grade" in result.stdout and read_files(scene) == before
    robot = read_manifest(scene.parent / "copy").robot
    assert robot.source == "measured" and robot.scene_from_base[1] == pytest.approx([1, 0, 0, -0.5])
    shutil.rmtree(scene)
    assert "is not a folder" in refusal(scene.parent, "edit", "scene", "robot.toml")
