"""Steps are small, since at its torque limit the arm overshoots a large one."""

import numpy as np
import pytest

from reconstruct.scene.manifest import Motors

RATE = 60
SHOULDER = 1


@pytest.fixture
def response(bare_scene, open_env):
    """How the shoulder really moves, and what its encoder says, after each of some commanded offsets."""
    env = open_env(bare_scene, "reach", action_space="joint_position", control_rate=RATE)

    def run(offsets, seed=0, **motors):
        first = env.reset(seed=seed, options={"conditions": {"motors": motors}})[0]["joint_positions"]
        origin, rows = env.world.robot.joint_positions()[SHOULDER], []
        for offset in offsets:
            sensed = env.step(np.append(first + offset * np.eye(7)[SHOULDER], -1))[0]["joint_positions"]
            rows.append((env.world.robot.joint_positions()[SHOULDER] - origin, (sensed - first)[SHOULDER]))
        return np.array(rows).T

    run.env = env
    return run


def first_move(angles):
    return int(np.argmax(np.abs(angles) > 0.004))


def test_delay_shifts_the_response_by_its_length(response):
    prompt, late = response([0.02] * 20)[0], response([0.02] * 20, delay_s=0.1)[0]
    assert late[6:] == pytest.approx(prompt[:-6], abs=1e-4)
    assert late[:6] == pytest.approx(0, abs=1e-4)


def test_a_delta_counts_from_the_angles_that_the_policy_saw(bare_scene, open_env):
    env = open_env(bare_scene, "reach", action_space="joint_velocity", control_rate=20)
    first = env.reset(seed=0, options={"conditions": {"motors.delay_s": 0.1}})[0]["joint_positions"][0]
    turns = [env.step(np.append(0.2 * np.eye(7)[0], -1))[0]["joint_positions"][0] for _ in range(8)]
    # Three commands are sent before the first shows, and all ask for the same angle.
    assert np.subtract(turns, first) == pytest.approx([0, 0, *[0.01] * 3, *[0.02] * 3], abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("rate", [10, 30, 120])
def test_identified_motors_answer_as_soon_at_any_control_rate(bare_scene, open_env, rate):
    env = open_env(bare_scene, "reach", action_space="joint_position", control_rate=rate)
    motors = Motors(delay_s={"value": 0.05}, joints={}, log_period_s=1 / 30)
    env.world.robot.entry = env.world.robot.entry.model_copy(update={"motors": motors})
    first = env.reset(seed=0, options={"conditions": {"motors.lag_s": 0.05}})[0]["joint_positions"]
    goal = np.append(first + 0.01 * np.eye(7)[0], -1)
    turns = [env.step(goal)[0]["joint_positions"][0] - first[0] for _ in range(rate // 10)]
    assert turns[-1] == pytest.approx(0.01 * (1 - np.exp(-(0.1 - 0.05 - 1 / 60) / 0.05)), abs=5e-4)


def test_jitter_varies_the_delay_with_the_seed(response):
    starts = [first_move(response([0.02] * 20, seed, delay_s=0.1, jitter_s=0.04)[0]) for seed in range(6)]
    assert len(set(starts)) > 2 and 3 < np.mean(starts) < 9


def test_lag_smooths_and_slows_a_move_that_still_arrives(response):
    slow = response([0.004] * 90, lag_s=0.03)[0]
    assert response([0.004])[0][0] > 0.0036 and 0.0004 < slow[0] < 0.0016
    assert slow[-1] == pytest.approx(0.004, abs=1e-4)


def test_backlash_loses_its_width_on_each_reversal_and_the_encoder_cannot_tell(response):
    sweep = np.interp(range(70), (0, 15, 20, 60), (0, 0.05, 0.05, -0.05))
    true, sensed = response(sweep, backlash_rad=0.02)
    assert true[[19, 69]] == pytest.approx([0.04, -0.04], abs=5e-4)
    assert sensed[[19, 69]] == pytest.approx([0.05, -0.05], abs=5e-4)


def test_a_command_inside_the_dead_band_is_ignored(response):
    true = response([0.0018] * 10 + [0.004] * 10, dead_band_rad=0.002)[0]
    assert true[[9, 19]] == pytest.approx([0, 0.004], abs=2e-4)


def test_the_speed_limit_is_a_share_of_the_rated_one(response):
    rated = response.env.world.robot.kinematics.joints[SHOULDER].max_speed
    assert response([-1] * 30, speed_share=0.2)[0][-1] == pytest.approx(-0.2 * rated / 2, rel=0.03)


def test_an_arm_with_too_little_torque_sinks(response):
    assert abs(response([0] * 15)[0][-1]) < 1e-4 < 0.01 < abs(response([0] * 15, torque_share=0.02)[0][-1])


def test_sag_lowers_the_tool_below_where_the_robot_thinks_it_is(response):
    response([0] * 5, sag_rad_per_nm=1e-3)
    arm = response.env.world.robot
    assert arm.encoder_errors == pytest.approx(-1e-3 * arm.gravity_torques(), abs=1e-4)
    assert (arm.scene_from_base @ arm.base_from_tool() - arm.scene_from_tool())[2, 3] > 0.005


@pytest.mark.slow
def test_drift_grows_with_the_root_of_time_unseen(response):
    response([0] * 4 * RATE, drift_rad=0.005)
    assert 0.005 < np.sqrt(np.mean(response.env.world.robot.encoder_errors**2)) < 0.02
    true, sensed = response([0] * RATE, drift_rad=0.02)
    assert np.abs(sensed).max() < 0.3 * np.abs(true).max()
