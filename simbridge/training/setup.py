"""Choose the time limit of training episodes, which is short because failed episodes run until it."""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from reconstruct.core.errors import InputError
from reconstruct.runtime.progress import report_if_slow
from simbridge.datasets.collecting import CollectionConfig, collect
from simbridge.datasets.reader import read_dataset
from simbridge.envs.config import PolicyInterface
from simbridge.envs.env import SceneEnv
from simbridge.envs.observations import select_visual_names
from simbridge.envs.vector_env import SceneVectorEnv, open_env_pool
from simbridge.policies.learned.features import VECTOR_KEY, encode_observations
from simbridge.policies.learned.network import PolicyNetwork
from simbridge.policies.learned.spec import SPEC_FILE, Axes, TrainedPolicySpec
from simbridge.policies.protocol import Fingerprint
from simbridge.policies.runner import PolicyRunner, resolve_policy_control
from simbridge.randomization.adr import ADR
from simbridge.rendering.camera_placement import resize_camera
from simbridge.robots.control_modes import ARM, DEFAULT_CONTROL_RATE_HZ, GRIPPER, ControlMode
from simbridge.rollout.env_spec import EnvSpec
from simbridge.rollout.episode import SeedPurpose, derive_episode_seed
from simbridge.rollout.pool import RolloutPool
from simbridge.sim.actions import encode_opening
from simbridge.tasks.task import MAX_HORIZON_S, Task
from simbridge.training.behavior_cloning import BehaviorCloning
from simbridge.training.config import EXPLORATION_RATE_HZ, RL_METHODS, TrainingConfig
from simbridge.training.dagger import DAgger
from simbridge.training.data import DataSource, check_compatible, read_demonstrations, read_examples

DEMONSTRATION_MARGIN = 1.5  # A policy gets this multiple of the duration of a typical demonstration.


def choose_horizon(plan: TrainingConfig, task: type[Task], sources: Sequence[DataSource]) -> float:
    """Return the plan's horizon, or else one in which the expert, the teacher and the data all finish."""
    if plan.horizon is not None:
        return plan.horizon
    needs = [task.training_horizon(), _find_teacher_horizon(plan.teacher, task)]
    for dataset in (source.dataset for source in sources if source.dataset.lengths):
        needs.append(math.ceil(DEMONSTRATION_MARGIN * np.median(dataset.lengths) / dataset.fps))
    return float(min(max(needs), MAX_HORIZON_S))


def _find_teacher_horizon(teacher: str | None, task: type[Task]) -> float:
    """A policy from `train` needs the horizon that it was trained with. Any other may need the task's."""
    if teacher in (None, "expert"):
        return task.training_horizon()
    spec_file = Path(str(teacher)).expanduser() / SPEC_FILE
    if spec_file.is_file():
        spec = TrainedPolicySpec.model_validate_json(spec_file.read_bytes())
        return float(spec.training.get("horizon", task.training_horizon()))
    return task.seconds


class Learner(Protocol):
    step: int
    keeps_best: bool  # Whether the result is the best that was evaluated. Otherwise it is the last.

    def advance(self, until: int) -> dict[str, float]:
        """Train up to a step, or a little past it, and give figures for the curves."""

    def network(self) -> PolicyNetwork:
        """As it stands."""

    def state(self) -> dict[str, Any]:
        """Dicts and lists of tensors, arrays and plain values."""

    def restore(self, state: dict[str, Any]) -> None: ...


logger = logging.getLogger(__name__)

DEMONSTRATIONS_FOLDER = "demonstrations"
DEMONSTRATION_NOISE = 0.8  # Clean demonstrations never show how to get back on course.
DEFAULT_CHUNK_S, EXECUTED_CHUNK_SHARE = 0.5, 0.25
BC_LAYER_WIDTHS, RL_LAYER_WIDTHS = [256, 256], [128, 128]
EXPLORATION_SPEED_SHARE = 0.5  # At full speed a learner only knocks things about.


@dataclass(frozen=True)
class TrainingSetup:
    config: TrainingConfig
    env: SceneEnv  # With the policy's own interface. It serves the evaluations.
    spec: TrainedPolicySpec
    sources: Sequence[DataSource]
    stamps: Mapping[str, Fingerprint]  # Of the policies that it learns from, by their role.


def prepare_training(plan: TrainingConfig, env: SceneEnv) -> TrainingSetup:
    """Meets every refusal that it can before anything is written."""
    sources = [DataSource(read_dataset(path), False, {}) for path in plan.data]
    sources += [
        DataSource(read_dataset(path), True, plan.renames, plan.real_action_space) for path in plan.real
    ]
    control, reinforcing = _choose_control(plan, sources), plan.method in RL_METHODS
    if reinforcing and control.space not in ("tool_delta", "joint_velocity"):
        raise InputError(
            f"{plan.method} explores in tool_delta or joint_velocity, not {control.space}. Give one."
        )
    cameras = [f"rgb_{camera.name}" for camera in env.world.manifest.cameras]
    names = ("state",) if reinforcing else plan.observations or tuple(cameras)
    # It is to be shown pictures that are drawn as those of its data were, and shrinks them itself.
    drawn_at = (sources[0].dataset.about or {}).get("image_size") if plan.data else plan.image_size
    env.set_interface(PolicyInterface(names, control, drawn_at))
    with report_if_slow("Checking the data"):
        check_compatible(sources, env, needs_rewards=reinforcing)
    stamps = {}
    if plan.method == "dagger":
        with closing(PolicyRunner("teacher", plan.teacher or "expert")) as teacher:
            teacher.check_observations(env)
            stamps["teacher"] = teacher.fingerprint
    env.horizon = choose_horizon(plan, env.task, sources)
    return TrainingSetup(plan, env, _make_spec(plan, env), sources, stamps)


def make_learner(
    job: TrainingSetup,
    folder: Path,
    workers: int,
    device: torch.device,
    widening: ADR | None,
    fresh: bool,
    stack: ExitStack,
) -> Learner:
    plan, spec, kinematics = job.config, job.spec, job.env.world.robot.kinematics
    sources = list(job.sources)
    if plan.method != "dagger" and plan.episode_count:
        how = CollectionConfig(seed=plan.seed, noise=DEMONSTRATION_NOISE)
        # The run's folder has been checked against the versions of the scene and the task.
        harvest = collect(
            SceneEnv(job.env.config),
            folder / DEMONSTRATIONS_FOLDER,
            plan.episode_count,
            how,
            workers,
            assume_unchanged=True,
        )
        if harvest.episodes != plan.episode_count:
            raise InputError(
                f"{folder / DEMONSTRATIONS_FOLDER} has grown from {plan.episode_count} to {harvest.episodes} episodes. "
                "To train on them all, give it as --data, with a new output folder."
            )
        logger.info("The expert's demonstrations are in %s. %s", folder / DEMONSTRATIONS_FOLDER, harvest)
        sources.append(DataSource(read_dataset(folder / DEMONSTRATIONS_FOLDER), False, {}))
    torch.manual_seed(plan.seed)
    if plan.method in RL_METHODS:
        return _make_rl_learner(job, sources, workers, device, widening, fresh, stack)
    cloning = BehaviorCloning(spec, plan.step_count, plan.seed, device)
    if plan.method == "dagger":
        teachers = {"teacher": plan.teacher or "expert"}
        renders = bool(select_visual_names(job.env.observations))
        pool = RolloutPool(teachers, workers, job.env.interface.control, renders=renders, device=device.type)
        stack.callback(pool.close)
        return DAgger(plan, spec, cloning, pool.add_env(EnvSpec.from_env(job.env).config), pool, widening)
    shares = {False: 1 - plan.real_share, True: plan.real_share} if plan.real else {False: 1.0}
    cloning.pools = [
        (read_examples(spec, [each for each in sources if each.is_real == is_real], kinematics), share)
        for is_real, share in shares.items()
    ]
    cloning.fit_scales(cloning.pools[0][0])
    return cloning


def _make_rl_learner(
    job: TrainingSetup,
    sources: Sequence[DataSource],
    workers: int,
    device: torch.device,
    widening: ADR | None,
    fresh: bool,
    stack: ExitStack,
) -> Learner:
    # Stable-Baselines3 is slow to load, and only these methods need it.
    from simbridge.training.sb3 import ENV_COUNTS, SB3Learner, SB3VecEnv, add_demonstrations

    plan, spec, env, network = job.config, job.spec, job.env, PolicyNetwork(job.spec)
    first = {name: value[None] for name, value in _reset_to_first_episode(env).items()}
    scale, mean = env.actions.high.copy(), np.zeros(len(env.actions.high))
    if not sources:
        arm, gripper = env.actions.slices[ARM], env.actions.slices[GRIPPER]
        scale[arm] *= EXPLORATION_SPEED_SHARE
        if not env.task.needs_grasp:
            scale[gripper] = 0
            mean[gripper] = encode_opening(env.world.robot.model.gripper, env.start.opening)
        if not env.task.needs_rotation and spec.action_space == "tool_delta":
            scale[arm][3:] = 0
    network.vector_mean.copy_(torch.from_numpy(encode_observations(spec, first)[VECTOR_KEY][0]))
    network.move_mean.copy_(torch.from_numpy(mean))
    network.move_scale.copy_(torch.from_numpy(scale))
    count = ENV_COUNTS[plan.method]
    pool = stack.enter_context(closing(open_env_pool(min(workers, count) if workers > 1 else 0)))
    adapter = SB3VecEnv(SceneVectorEnv(SceneEnv(env.config), count, pool), spec, network, plan.seed, widening)
    learner = SB3Learner(plan, spec, network, adapter, env.interface.control.count_steps(env.horizon), device)
    if sources:
        episodes = read_demonstrations(spec, sources, env.world.robot.kinematics)
        add_demonstrations(learner, spec, episodes, plan.step_count, clone=fresh and plan.step_count > 0)
    return learner


def _choose_control(plan: TrainingConfig, sources: Sequence[DataSource]) -> ControlMode:
    """What the plan leaves open comes from the first data set, or the teacher."""
    usual = ControlMode(
        rate=EXPLORATION_RATE_HZ
        if plan.method in RL_METHODS and not plan.episodes
        else DEFAULT_CONTROL_RATE_HZ
    )
    if sources:
        usual = ControlMode(sources[0].action_space or usual.space, sources[0].dataset.fps)
    elif plan.teacher:
        return resolve_policy_control(plan.teacher, plan.action_space, plan.control_rate)
    rate = usual.rate if plan.control_rate is None else plan.control_rate
    return ControlMode(plan.action_space or usual.space, rate)


def _make_spec(plan: TrainingConfig, env: SceneEnv) -> TrainedPolicySpec:
    control, inputs = env.interface.control, {}
    for name in env.observations:
        kind, _, camera = name.partition("_")
        inputs[name] = list(env.observer.spaces[name].shape)
        if kind in ("rgb", "depth"):
            # A width and a height crop the rendered view, whose proportions the network then keeps.
            crop = env.interface.image_size if isinstance(env.interface.image_size, tuple) else None
            small = resize_camera(resize_camera(env.rig.cameras[camera], crop), plan.image_size)
            inputs[name][:2] = small.height, small.width
    chunk = (plan.chunk or control.count_steps(DEFAULT_CHUNK_S)) if plan.method == "bc" else 1
    return TrainedPolicySpec(
        inputs=inputs,
        image_size=env.interface.image_size,
        action_space=control.space,
        control_rate=control.rate,
        action_names=list(env.actions.names),
        action_low=env.actions.low.tolist(),
        action_high=env.actions.high.tolist(),
        chunk=chunk,
        played=max(1, round(EXECUTED_CHUNK_SHARE * chunk)),
        axes=_choose_axes(env),
        widths=RL_LAYER_WIDTHS if plan.method in RL_METHODS else BC_LAYER_WIDTHS,
        bounding="tanh" if plan.method == "sac" else "clip" if plan.method == "ppo" else "none",
    )


def _choose_axes(env: SceneEnv) -> Axes:
    """Those in which like situations need like moves, wherever they arise."""
    on_tool = [name for name, camera in env.rig.cameras.items() if camera.mount == "tool"]
    if any(
        name == "points" or name.partition("_")[2] in on_tool
        for name in select_visual_names(env.observations)
    ):
        return "tool"
    if "state" not in env.observations:
        return "base"
    if env.task.needs_grasp:
        return "tool"
    _reset_to_first_episode(env)
    way = env.start.goal - env.start.scene_from_target[:3, 3]
    return "goal" if np.linalg.norm(way[:2]) > 0.03 else "base"


def _reset_to_first_episode(env: SceneEnv) -> dict[str, np.ndarray]:
    return env.reset(seed=derive_episode_seed(0, 0, SeedPurpose.TRAINING))[0]
