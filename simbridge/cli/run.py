"""`simbridge run`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from simbridge.cli import task_options as options
from simbridge.cli.reuse_option import AssumeUnchanged

OptionalNames = list[str] | None
OptionalPaths = list[Path] | None


def run(
    file: Annotated[
        Path, typer.Argument(metavar="STUDY.toml", help="Scans, tasks, policies and real results.")
    ],
    out: Annotated[Path | None, typer.Option("-o", "--out", metavar="DIR", help="Where it all goes.")] = None,
    scan: Annotated[OptionalPaths, typer.Option("--scan", metavar="SCAN", help="May be repeated.")] = None,
    scene: Annotated[OptionalPaths, typer.Option("--scene", metavar="SCENE", help="May be repeated.")] = None,
    task: Annotated[OptionalNames, typer.Option("--task", metavar="TASK", help="May be repeated.")] = None,
    policy: Annotated[OptionalNames, typer.Option(metavar="P", help="May be repeated.")] = None,
    real: Annotated[OptionalPaths, typer.Option(metavar="TABLE", help="May be repeated.")] = None,
    quality: Annotated[str | None, typer.Option(metavar="draft|standard|high")] = None,
    device: Annotated[
        str | None, typer.Option(metavar="auto|cpu|cuda", help="For building and evaluating.")
    ] = None,
    episodes: Annotated[int | None, typer.Option(metavar="N", min=1)] = None,
    seed: Annotated[int | None, typer.Option(metavar="S", min=0)] = None,
    target: options.Target = None,
    randomize: Annotated[bool | None, typer.Option("--randomize/--no-randomize")] = None,
    videos: Annotated[int | None, typer.Option(metavar="N", min=0)] = None,
    workers: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="For building and evaluating.")
    ] = None,
    ray: Annotated[bool | None, typer.Option("--ray/--no-ray", help="Work on a Ray cluster.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Build and play even what is up to date.")] = False,
    horizon: options.Horizon = None,
    assume_unchanged: AssumeUnchanged = False,
) -> None:
    """Build, evaluate and correlate, as a file says. Flags override it. Run it again to resume."""
    from reconstruct.runtime.config_files import read_toml
    from simbridge.batches.study_file import Study, expand_policies, resolve_if_path

    study, here = read_toml(file := file.expanduser(), Study), Path.cwd() / "the command line"

    from simbridge.batches.outcomes import choose_exit_status
    from simbridge.batches.study import run_study
    from simbridge.batches.summaries import format_outcome_table, list_failure_reasons
    from simbridge.tasks.catalog import TASKS

    evaluating = _drop_unset(
        episodes=episodes,
        seed=seed,
        target=target,
        randomize=randomize,
        videos=videos,
        workers=workers,
        horizon=horizon,
    )
    changes = _drop_unset(
        out=out and str(out.expanduser().absolute()),
        scans=_make_absolute(scan),
        scenes=_make_absolute(scene),
        tasks=[each if each in TASKS else resolve_if_path(here, each) for each in task] if task else None,
        real=_make_absolute(real),
        ray=ray,
        build=study.build.model_copy(update=_drop_unset(quality=quality, device=device, workers=workers)),
        eval=study.eval.model_copy(update=evaluating | ({"ranges": None} if randomize is False else {})),
    )
    policies = expand_policies(here, policy) if policy else expand_policies(file, study.policies)
    account = run_study(file, study.model_copy(update=changes), policies, force, assume_unchanged)
    outcomes = [*account.scenes, *account.steps]
    parts = [
        account.scenes and format_outcome_table(account.scenes),
        account.results,
        account.correlation,
        "\n".join(list_failure_reasons(outcomes)),
    ]
    print(*filter(None, parts), f"See {account.page}.", sep="\n\n")
    raise typer.Exit(choose_exit_status(outcomes))


def _drop_unset(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _make_absolute(paths: OptionalPaths) -> OptionalNames:
    return [str(path.expanduser().absolute()) for path in paths] if paths else None
