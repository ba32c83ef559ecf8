import csv
import json
from contextlib import closing

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from benchmarks.hidden_contacts import compare_contact_plans
from reconstruct.scene.reader import read_manifest
from reconstruct.scene.writer import write_manifest
from simbridge import InputError, make_env
from simbridge.editing.draft import Draft
from simbridge.randomization.ranges import Ranges
from simbridge.sim.world import World
from simbridge.sysid import contact_exploration as planning
from simbridge.sysid.contact_commands import _store_contact, calibrate_contact
from simbridge.sysid.contact_fit import ContactFit
from simbridge.sysid.logs import read_object_runs
from simbridge.sysid.validation import Estimate, read_complete_manifest
from tests.simbridge.cli import commands
from tests.simbridge.episodes import expert_succeeds
from tests.simbridge.sysid.generated_logs import FRICTION, write_slide_log


@pytest.fixture
def scene(scenes, tmp_path):
    return scenes.write_scene(tmp_path / "scene", scenes.tabletop())


@pytest.mark.slow
def test_slides_give_the_friction_and_say_that_they_cannot_give_the_restitution(scene, tmp_path):
    before = read_manifest(scene)
    done = commands.run(
        "calibrate",
        "contact",
        scene,
        write_slide_log(scene, tmp_path / "log.csv"),
        "--object",
        "box",
        "--json",
    )
    result, after = json.loads(done.stdout), read_manifest(scene)
    assert result["values"]["friction"]["value"] == pytest.approx(FRICTION, abs=0.025)
    assert result["undetermined"] == ["restitution"]
    assert result["held_out_miss_m"]["after"] < 0.01 < result["held_out_miss_m"]["before"]
    box, table = after.objects[0], after.supports[0]
    assert box.friction.value * table.friction.value == pytest.approx(result["values"]["friction"]["value"])
    assert (box.friction.source, box.restitution.source) == ("identified", "assumed")
    assert after.objects[1:] == before.objects[1:]
    assert after.supports == before.supports
    assert np.ptp(friction_on_table(after, "box")) < np.ptp(friction_on_table(before, "box")) / 8
    assert friction_on_table(after, "can") == pytest.approx(friction_on_table(before, "can"))
    # As some stored scenes have it.
    unit = table.model_copy(update={"friction": Estimate(table.friction.value, 0.0).to_physical()})
    assert Ranges.from_manifest(after.model_copy(update={"supports": [unit]})) == Ranges.from_manifest(after)


@pytest.mark.slow
def test_a_friction_that_was_fitted_on_a_slippery_table_does_not_loosen_the_grip(scenes, tmp_path):
    size = (0.04, 0.04, 0.04)
    box = scenes.Thing(scenes.block(*size), density=1.5 / np.prod(size), mass_source="measured")
    scene = scenes.write_scene(tmp_path / "scene", {"box": box})
    before = read_manifest(scene).objects[0].friction.value
    draft = Draft(scene, read_manifest(scene))
    for fitted in (0.2, 0.08):
        fit = ContactFit(Estimate(fitted, 0.005), Estimate(0.0, None))
        _store_contact(draft, draft.require_entry("box"), draft.manifest.supports[0], fit)
    write_manifest(scene, draft.manifest)
    friction = read_manifest(scene).objects[0].friction
    assert (friction.value, friction.grip) == pytest.approx((0.1, before))
    with closing(make_env(scene, "lift", observations=["state"])) as env:
        assert expert_succeeds(env, seed=0)


def friction_on_table(manifest, name):
    ranges = Ranges.from_manifest(manifest).by_key
    return np.multiply(ranges[f"contact.{name}.friction"], ranges["contact.table.friction"])


@pytest.mark.slow
def test_proposed_runs_keep_the_object_on_its_support_and_aim_at_what_is_open(table_scene, tmp_path):
    out = tmp_path / "runs.csv"
    done = commands.run("calibrate", "explore", table_scene.folder, "--object=box", "--runs=8", "-o", out)
    assert done.returncode == 0 and "calibrate contact SCENE LOG --object box" in done.stdout
    runs = list(csv.DictReader(out.read_text(encoding="utf-8-sig").splitlines()))
    assert len(runs) == 8 and {run["kind"] for run in runs} == {"slide", "drop"}
    folder, manifest = read_complete_manifest(table_scene.folder)
    box, least = manifest.objects[0], friction_on_table(manifest, "box")[1]
    for run in (run for run in runs if run["kind"] == "slide"):
        assert float(run["speed_m_s"]) ** 2 / (2 * least * 9.81) <= float(run["room_m"]) + 0.001
    with closing(World(folder, manifest)) as world:
        slow, fast = (planning.list_experiments(world, box, least, share) for share in (0.1, 0.2))
        tops = [max(each.speed for each in offered) for offered in (slow, fast)]
        assert tops[1] == pytest.approx(2 * tops[0], abs=0.015)
        known = box.model_copy(update={"friction": Estimate(0.4, 0.005).to_physical()})
        assert all(
            each.height for each in planning.choose_experiments(fast, planning.sample_prior(world, known), 6)
        )


@pytest.mark.slow
def test_proposed_runs_identify_a_hidden_contact_better_than_random_ones(table_scene):
    folder, manifest = read_complete_manifest(table_scene.folder)
    errors = [compare_contact_plans(folder, manifest, manifest.objects[0], seed) for seed in (20, 21, 22)]
    proposed, random = np.mean(errors, axis=0)
    assert proposed < min(random, 0.2)


@pytest.mark.slow
def test_logs_that_show_nothing_are_refused(scene, tmp_path):
    for log, name, message in (
        (write_slide_log(scene, tmp_path / "idle.csv", speed=0), "box", "determine neither friction"),
        (write_slide_log(scene, tmp_path / "few.csv", count=2), "box", "hold 2 runs"),
        (tmp_path / "idle.csv", None, "--object which was logged: box, can"),
    ):
        with pytest.raises(InputError, match=message):
            calibrate_contact(scene, [log], [], name, "center")


def test_velocities_found_from_real_poses_are_the_logged_ones(real_data, tmp_path):
    run = read_object_runs(real_data / "logs/cube_tosses/tosses.csv.gz")[0]
    poses = np.column_stack([run.times, run.positions, Rotation.from_matrix(run.rotations).as_quat()])
    np.savetxt(tmp_path / "poses.csv", poses, delimiter=",", header="t,x,y,z,qx,qy,qz,qw", comments="")
    (found,) = read_object_runs(tmp_path / "poses.csv")
    assert found.velocity == pytest.approx(run.velocity, abs=0.06)
    assert found.angular_velocity == pytest.approx(run.angular_velocity, abs=0.3)
