"""`simbridge collect`."""

from pathlib import Path
from typing import Annotated

import typer

from reconstruct.core.errors import InputError
from simbridge.cli import options as options
from simbridge.cli.options import AssumeUnchanged


def collect(
    scene: options.Scene,
    task: options.Task,
    episodes: Annotated[int, typer.Option(metavar="N", help="How many the data set is to hold.")],
    out: Annotated[
        Path, typer.Option("-o", "--out", metavar="DATASET", help="A new folder, or one to go on in.")
    ],
    target: options.Target = None,
    destination: options.Destination = None,
    horizon: options.Horizon = None,
    policy: Annotated[
        str, typer.Option(metavar="P", help="expert, random, a trained folder or module:function.")
    ] = "expert",
    observation: options.Observations = None,
    action_space: options.ActionSpace = None,
    control_rate: options.ControlRate = None,
    image_size: Annotated[
        str | None,
        typer.Option(metavar="PIXELS", help="The longer side, or WIDTHxHEIGHT. By default the cameras' own."),
    ] = None,
    randomize: options.Randomize = False,
    ranges: options.RangesFile = None,
    noise: Annotated[
        float,
        typer.Option(metavar="SHARE", help="Nudge the arm, so that the data shows recoveries. Try 0.8."),
    ] = 0.0,
    keep_failures: Annotated[bool, typer.Option("--keep-failures", help="Keep every episode.")] = False,
    lossless: Annotated[
        bool, typer.Option("--lossless", help="Store colour as PNG images, not video.")
    ] = False,
    seed: Annotated[int, typer.Option(metavar="S", help="Decides the episodes.")] = 0,
    workers: options.Workers = None,
    ray: options.Ray = False,
    assume_unchanged: AssumeUnchanged = False,
) -> None:
    """Record demonstrations as a LeRobot data set. The same command goes on after an interruption."""
    from reconstruct.runtime.progress import report_if_slow
    from simbridge.core.arguments import check_episode_count, check_image_size
    from simbridge.datasets import collecting
    from simbridge.envs.config import PolicyInterface
    from simbridge.envs.env import make_env
    from simbridge.policies.runner import resolve_policy_control
    from simbridge.rollout.scene_snapshot import SceneSnapshot
    from simbridge.tasks.catalog import resolve_task

    check_episode_count("--episodes", episodes)
    resolve_task(task)
    size = None if image_size is None else check_image_size(image_size, "--image-size")
    how = collecting.CollectionConfig(policy, seed, noise, keep_failures, lossless)
    control = resolve_policy_control(policy, action_space, control_rate)
    with SceneSnapshot(scene) as snapshot:
        with report_if_slow("Preparing the task"):
            env = make_env(
                snapshot.scene,
                task,
                target,
                destination=destination,
                horizon=horizon,
                randomize=ranges or randomize,
            )
        names = observation or [f"rgb_{camera}" for camera in env.rig.cameras]
        env.set_interface(PolicyInterface(tuple(names), control, size))
        harvest = collecting.collect(env, out.expanduser(), episodes, how, workers, ray, assume_unchanged)
    print(f"{out}: {harvest}")


def train(
    scene: options.Scene,
    task: options.Task,
    out: Annotated[
        Path, typer.Option("-o", "--out", metavar="POLICY", help="A new folder, or one to go on in.")
    ],
    method: Annotated[
        str, typer.Option(metavar="NAME", help="bc (behaviour cloning), ppo, sac or dagger.")
    ] = "bc",
    target: options.Target = None,
    destination: options.Destination = None,
    horizon: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="An episode's time limit, in simulated time. By default a short one that suits the data.",
        ),
    ] = None,
    observation: options.Observations = None,
    action_space: options.ActionSpace = None,
    control_rate: options.ControlRate = None,
    image_size: Annotated[
        str, typer.Option(metavar="PIXELS", help="The network's images: the longer side, or WIDTHxHEIGHT.")
    ] = "64",
    steps: Annotated[
        int | None, typer.Option(metavar="N", help="Of gradients for bc and dagger, else of the environment.")
    ] = None,
    data: Annotated[
        list[Path] | None,
        typer.Option(metavar="DATASET", help="Demonstrations from `collect`. May be repeated."),
    ] = None,
    episodes: Annotated[
        int | None, typer.Option(metavar="N", help="Without --data: how many demonstrations to collect.")
    ] = None,
    real: Annotated[
        list[Path] | None,
        typer.Option(metavar="DATASET", help="A real LeRobot data set to mix in. May be repeated."),
    ] = None,
    real_share: Annotated[
        float, typer.Option(metavar="SHARE", help="Of each batch, for the real data.")
    ] = 0.3,
    real_action_space: Annotated[
        str | None, typer.Option(metavar="SPACE", help="What the real data's actions are.")
    ] = None,
    rename: Annotated[
        list[str] | None, typer.Option(metavar="THEIRS=OURS", help="A key of the real data. May be repeated.")
    ] = None,
    chunk: Annotated[
        int | None,
        typer.Option(metavar="N", help="Actions that bc predicts at once. By default half a second's."),
    ] = None,
    teacher: Annotated[
        str | None, typer.Option(metavar="P", help="For dagger: any policy. By default the expert.")
    ] = None,
    randomize: options.Randomize = False,
    ranges: options.RangesFile = None,
    adr: Annotated[
        bool, typer.Option("--adr", help="Widen the ranges from nothing, as the policy copes.")
    ] = False,
    evaluations: Annotated[int, typer.Option(metavar="N", help="How often the policy is evaluated.")] = 4,
    evaluation_episodes: Annotated[int, typer.Option(metavar="N", help="Episodes in each evaluation.")] = 20,
    seed: Annotated[int, typer.Option(metavar="S", help="Decides the episodes and the first weights.")] = 0,
    workers: options.Workers = None,
    assume_unchanged: AssumeUnchanged = False,
    device: Annotated[str, typer.Option(metavar="auto|cpu|cuda", help="Where it draws and learns.")] = "auto",
) -> None:
    """Train a policy in a scene. The same command goes on from the last checkpoint."""
    import torch

    from reconstruct.runtime.progress import report_if_slow
    from simbridge.core.arguments import check_image_size
    from simbridge.envs.env import make_env
    from simbridge.rollout.scene_snapshot import SceneSnapshot
    from simbridge.scene import load_scene
    from simbridge.training import run
    from simbridge.training.config import TrainingConfig

    if bad := [pair for pair in rename or [] if not all(pair.partition("="))]:
        raise InputError(
            f"--rename is {bad[0]!r}. Give THEIRS=OURS: the data's key, and the one that it stands for."
        )
    plan = TrainingConfig(
        method=method,
        observations=tuple(observation or ()),
        action_space=action_space,
        control_rate=control_rate,
        horizon=horizon,
        image_size=check_image_size(image_size, "--image-size"),
        steps=steps,
        episodes=episodes,
        data=tuple(path.expanduser() for path in data or ()),
        real=tuple(path.expanduser() for path in real or ()),
        real_share=real_share,
        real_action_space=real_action_space,
        renames=dict(pair.partition("=")[::2] for pair in rename or []),
        chunk=chunk,
        teacher=teacher,
        adr=adr,
        seed=seed,
        evaluations=evaluations,
        evaluation_episodes=evaluation_episodes,
    )
    workers = torch.get_num_threads() if workers is None else workers
    with SceneSnapshot(scene) as snapshot:
        with report_if_slow("Preparing the task"):
            opened, varied = load_scene(snapshot.folder, device), ranges or randomize or adr
            env = make_env(opened, task, target, destination=destination, randomize=varied)
        outcome = run.train(env, out.expanduser(), plan, workers, opened.device, assume_unchanged)
    print(f"{out}: {outcome}")
