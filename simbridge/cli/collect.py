"""`simbridge collect`."""

from pathlib import Path
from typing import Annotated

import typer

from simbridge.cli import task_options as options
from simbridge.cli.reuse_option import AssumeUnchanged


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
