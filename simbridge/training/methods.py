"""From a plan to its learner: settle the inputs and the actions, and check or collect the data."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from reconstruct.core.errors import InputError
from reconstruct.runtime.progress import report_if_slow
from simbridge.datasets.collecting import Collection, collect
from simbridge.datasets.reader import read_dataset
from simbridge.envs.config import Interface
from simbridge.envs.env import SceneEnv
from simbridge.envs.observations import visual
from simbridge.envs.vector_env import SceneVectorEnv, open_env_pool
from simbridge.policies.learned.inputs import VECTOR, prepared
from simbridge.policies.learned.network import Network
from simbridge.policies.learned.spec import Axes, Spec
from simbridge.policies.protocol import Stamp
from simbridge.policies.runner import PolicyRunner, shared_control
from simbridge.randomization.adr import Widening
from simbridge.rendering.camera_rig import resized
from simbridge.robots.control_modes import ARM, CONTROL_RATE, GRIPPER, Control
from simbridge.rollout.episode import Purpose, episode_seed
from simbridge.rollout.pool import RolloutPool
from simbridge.rollout.settings import Setting
from simbridge.sim.actions import encode_opening
from simbridge.training.behavior_cloning import Cloning
from simbridge.training.dagger import Distilling
from simbridge.training.examples import demonstrations, read_examples
from simbridge.training.horizons import choose_horizon
from simbridge.training.learner import Learner
from simbridge.training.mismatches import Source, check_fit
from simbridge.training.plan import EXPLORING_RATE, REINFORCING, Plan

logger = logging.getLogger(__name__)

OWN_DATA = "demonstrations"
OWN_NOISE = 0.8  # Clean demonstrations never show how to get back on course.
CHUNK_SECONDS, PLAYED_SHARE = 0.5, 0.25
CLONING_WIDTHS, REINFORCING_WIDTHS = [256, 256], [128, 128]
EXPLORING_PACE = 0.5  # At full speed a learner only knocks things about.


@dataclass(frozen=True)
class Job:
    config: Plan
    env: SceneEnv  # With the policy's own interface. It serves the evaluations.
    spec: Spec
    sources: Sequence[Source]
    stamps: Mapping[str, Stamp]  # Of the policies that it learns from, by their role.


def prepare(plan: Plan, env: SceneEnv) -> Job:
    """Meets every refusal that it can before anything is written."""
    sources = [Source(read_dataset(path), False, {}) for path in plan.data]
    sources += [Source(read_dataset(path), True, plan.renames, plan.real_action_space) for path in plan.real]
    control, reinforcing = _control(plan, sources), plan.method in REINFORCING
    if reinforcing and control.space not in ("tool_delta", "joint_velocity"):
        raise InputError(
            f"{plan.method} explores in tool_delta or joint_velocity, not {control.space}. Give one."
        )
    cameras = [f"rgb_{camera.name}" for camera in env.world.manifest.cameras]
    names = ("state",) if reinforcing else plan.observations or tuple(cameras)
    # It is to be shown pictures that are drawn as those of its data were, and shrinks them itself.
    drawn_at = (sources[0].dataset.about or {}).get("image_size") if plan.data else plan.image_size
    env.set_interface(Interface(names, control, drawn_at))
    with report_if_slow("Checking the data"):
        check_fit(sources, env, needs_rewards=reinforcing)
    stamps = {}
    if plan.method == "dagger":
        with closing(PolicyRunner("teacher", plan.teacher or "expert")) as teacher:
            teacher.check_observations(env)
            stamps["teacher"] = teacher.fingerprint
    env.horizon = choose_horizon(plan, env.task, sources)
    return Job(plan, env, _spec(plan, env), sources, stamps)


def learner_for(
    job: Job,
    folder: Path,
    workers: int,
    device: torch.device,
    widening: Widening | None,
    fresh: bool,
    stack: ExitStack,
) -> Learner:
    plan, spec, kinematics = job.config, job.spec, job.env.world.robot.kinematics
    sources = list(job.sources)
    if plan.method != "dagger" and plan.episode_count:
        how = Collection(seed=plan.seed, noise=OWN_NOISE)
        # The run's folder has been checked against the versions of the scene and the task.
        harvest = collect(
            SceneEnv(job.env.config),
            folder / OWN_DATA,
            plan.episode_count,
            how,
            workers,
            assume_unchanged=True,
        )
        if harvest.episodes != plan.episode_count:
            raise InputError(
                f"{folder / OWN_DATA} has grown from {plan.episode_count} to {harvest.episodes} episodes. "
                "To train on them all, give it as --data, with a new output folder."
            )
        logger.info("The expert's demonstrations are in %s. %s", folder / OWN_DATA, harvest)
        sources.append(Source(read_dataset(folder / OWN_DATA), False, {}))
    torch.manual_seed(plan.seed)
    if plan.method in REINFORCING:
        return _reinforcing(job, sources, workers, device, widening, fresh, stack)
    cloning = Cloning(spec, plan.step_count, plan.seed, device)
    if plan.method == "dagger":
        teachers = {"teacher": plan.teacher or "expert"}
        renders = bool(visual(job.env.observations))
        pool = RolloutPool(teachers, workers, job.env.interface.control, renders=renders, device=device.type)
        stack.callback(pool.close)
        return Distilling(plan, spec, cloning, pool.add_env(Setting.from_env(job.env).config), pool, widening)
    shares = {False: 1 - plan.real_share, True: plan.real_share} if plan.real else {False: 1.0}
    cloning.pools = [
        (read_examples(spec, [each for each in sources if each.is_real == is_real], kinematics), share)
        for is_real, share in shares.items()
    ]
    cloning.fit_scales(cloning.pools[0][0])
    return cloning


def _reinforcing(
    job: Job,
    sources: Sequence[Source],
    workers: int,
    device: torch.device,
    widening: Widening | None,
    fresh: bool,
    stack: ExitStack,
) -> Learner:
    # Stable-Baselines3 is slow to load, and only these methods need it.
    from simbridge.training.guidance import guide
    from simbridge.training.reinforcement import ENVIRONMENTS, Reinforcing
    from simbridge.training.sb3_env import BaselinesEnv

    plan, spec, env, network = job.config, job.spec, job.env, Network(job.spec)
    first = {name: value[None] for name, value in _a_start(env).items()}
    scale, mean = env.actions.high.copy(), np.zeros(len(env.actions.high))
    if not sources:
        arm, gripper = env.actions.slices[ARM], env.actions.slices[GRIPPER]
        scale[arm] *= EXPLORING_PACE
        if not env.task.needs_grasp:
            scale[gripper] = 0
            mean[gripper] = encode_opening(env.world.robot.model.gripper, env.start.opening)
        if not env.task.needs_rotation and spec.action_space == "tool_delta":
            scale[arm][3:] = 0
    network.vector_mean.copy_(torch.from_numpy(prepared(spec, first)[VECTOR][0]))
    network.move_mean.copy_(torch.from_numpy(mean))
    network.move_scale.copy_(torch.from_numpy(scale))
    count = ENVIRONMENTS[plan.method]
    pool = stack.enter_context(closing(open_env_pool(min(workers, count) if workers > 1 else 0)))
    adapter = BaselinesEnv(
        SceneVectorEnv(SceneEnv(env.config), count, pool), spec, network, plan.seed, widening
    )
    learner = Reinforcing(
        plan, spec, network, adapter, env.interface.control.count_steps(env.horizon), device
    )
    if sources:
        episodes = demonstrations(spec, sources, env.world.robot.kinematics)
        guide(learner, spec, episodes, plan.step_count, clone=fresh and plan.step_count > 0)
    return learner


def _control(plan: Plan, sources: Sequence[Source]) -> Control:
    """What the plan leaves open comes from the first data set, or the teacher."""
    usual = Control(rate=EXPLORING_RATE if plan.method in REINFORCING and not plan.episodes else CONTROL_RATE)
    if sources:
        usual = Control(sources[0].action_space or usual.space, sources[0].dataset.fps)
    elif plan.teacher:
        return shared_control(plan.teacher, plan.action_space, plan.control_rate)
    rate = usual.rate if plan.control_rate is None else plan.control_rate
    return Control(plan.action_space or usual.space, rate)


def _spec(plan: Plan, env: SceneEnv) -> Spec:
    control, inputs = env.interface.control, {}
    for name in env.observations:
        kind, _, camera = name.partition("_")
        inputs[name] = list(env.observer.spaces[name].shape)
        if kind in ("rgb", "depth"):
            # A width and a height crop the rendered view, whose proportions the network then keeps.
            crop = env.interface.image_size if isinstance(env.interface.image_size, tuple) else None
            small = resized(resized(env.rig.cameras[camera], crop), plan.image_size)
            inputs[name][:2] = small.height, small.width
    chunk = (plan.chunk or control.count_steps(CHUNK_SECONDS)) if plan.method == "bc" else 1
    return Spec(
        inputs=inputs,
        image_size=env.interface.image_size,
        action_space=control.space,
        control_rate=control.rate,
        action_names=list(env.actions.names),
        action_low=env.actions.low.tolist(),
        action_high=env.actions.high.tolist(),
        chunk=chunk,
        played=max(1, round(PLAYED_SHARE * chunk)),
        axes=_axes(env),
        widths=REINFORCING_WIDTHS if plan.method in REINFORCING else CLONING_WIDTHS,
        bounding="tanh" if plan.method == "sac" else "clip" if plan.method == "ppo" else "none",
    )


def _axes(env: SceneEnv) -> Axes:
    """Those in which like situations need like moves, wherever they arise."""
    on_tool = [name for name, camera in env.rig.cameras.items() if camera.mount == "tool"]
    if any(name == "points" or name.partition("_")[2] in on_tool for name in visual(env.observations)):
        return "tool"
    if "state" not in env.observations:
        return "base"
    if env.task.needs_grasp:
        return "tool"
    _a_start(env)
    way = env.start.goal - env.start.scene_from_target[:3, 3]
    return "goal" if np.linalg.norm(way[:2]) > 0.03 else "base"


def _a_start(env: SceneEnv) -> dict[str, np.ndarray]:
    return env.reset(seed=episode_seed(0, 0, Purpose.TRAINING))[0]
