"""`simbridge correlate`."""

import json
import logging
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from reconstruct.runtime.atomic_output import open_draft_folder
from simbridge.cli import options as options
from simbridge.cli.options import AssumeUnchanged

logger = logging.getLogger(__name__)

Paths = list[Path] | None


def correlate(
    tables: Annotated[
        Paths, typer.Argument(metavar="[TABLE]...", help="CSV, XLSX or JSON, with a domain column.")
    ] = None,
    sim: Annotated[Paths, typer.Option(metavar="TABLE", help="Simulated results. May be repeated.")] = None,
    real: Annotated[Paths, typer.Option(metavar="TABLE", help="Real results. May be repeated.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")] = False,
    out: Annotated[
        Path | None,
        typer.Option("-o", "--out", metavar="DIR", help="A folder for the report: HTML, Markdown and JSON."),
    ] = None,
) -> None:
    """Say how well success in simulation predicts success on the real robot."""
    sides = ((tables, None), (sim, "sim"), (real, "real"))
    given = [(path, side) for paths, side in sides for path in paths or []]
    if out is None:
        from simbridge.correlation.correlate import correlate_sides

        correlation = correlate_sides(given)
    else:
        from simbridge.correlation.report import correlate_into

        correlation = correlate_into(given, out)
        logger.info("Wrote report.html, report.md and correlation.json to %s", out)
    print(json.dumps(correlation.to_dict(), indent=2) if as_json else correlation)


MAX_VARIATION_EPISODES = 10_000  # There are up to about 60 variations.


def diagnose(
    scene: options.Scene,
    task: options.Task,
    policy: Annotated[str, typer.Option(metavar="P", help=f"{options.POLICY_HELP} NAME=P names it.")],
    out: Annotated[Path, typer.Option("-o", "--out", metavar="DIR", help="A folder for the report.")],
    real: Annotated[
        Path | None,
        typer.Option(metavar="LOG", help="Real trials, a row each, to find the source of their failures."),
    ] = None,
    target: options.Target = None,
    destination: options.Destination = None,
    horizon: options.Horizon = None,
    episodes: Annotated[
        int, typer.Option(metavar="N", min=2, max=MAX_VARIATION_EPISODES, help="For each variation.")
    ] = 20,
    seed: Annotated[int, typer.Option(metavar="S", min=0, help="Decides the episodes' starts.")] = 0,
    workers: options.EvalWorkers = None,
    ray: options.Ray = False,
    timeout: options.Timeout = 60.0,
    assume_unchanged: AssumeUnchanged = False,
) -> None:
    """Rank what a policy is sensitive to, and name the likely source of its real failures."""
    from simbridge.diagnosis import diagnose as run
    from simbridge.diagnosis.diagnose import write_report
    from simbridge.diagnosis.logs import read_real_log
    from simbridge.diagnosis.sensitivity import SensitivityAnalyzer
    from simbridge.evaluation.evaluator import EvaluationConfig, Evaluator
    from simbridge.evaluation.journal import get_journal_path
    from simbridge.policies.loaders import needs_isolation
    from simbridge.policies.names import parse_policy_arguments

    out = out.expanduser().resolve()
    ((name, source),) = parse_policy_arguments([policy]).items()
    config = EvaluationConfig(
        [scene],
        [task],
        {name: source},
        episodes,
        target=target,
        destination=destination,
        seed=seed,
        workers=1 if workers is None and not ray else workers,
        ray=ray,
        timeout=timeout,
        horizon=horizon,
        assume_unchanged=assume_unchanged,
    )
    journal = get_journal_path(out)
    with (
        open_draft_folder(out, "diagnosis") as folder,
        closing(
            Evaluator(config, isolate=needs_isolation(source), journal=journal, cap_workers=False)
        ) as evaluator,
    ):
        prober = SensitivityAnalyzer(evaluator, episodes, seed)
        place = prober.place
        log = (
            None
            if real is None
            else read_real_log(real, name, place.task, prober.ranges, place.scene, prober.setting)
        )
        diagnosis = run.diagnose(prober, f"{name} on {place.task} in {place.scene}", log)
        (folder / "diagnosis.json").write_text(json.dumps(diagnosis.to_dict(), indent=2) + "\n")
        write_report(diagnosis, folder)
    logger.info("Wrote report.html and diagnosis.json to %s", out)
    logger.info("Its episodes are kept in %s, for judging another log.", journal.name)
    print(diagnosis)


def evaluate(
    scenes: Annotated[
        list[Path], typer.Argument(metavar="SCENE...", help="Scene folders, or a folder of them.")
    ],
    task: options.Tasks,
    policy: Annotated[
        list[str], typer.Option(metavar="P", help=f"{options.POLICY_HELP} NAME=P names it. May be repeated.")
    ],
    out: Annotated[Path, typer.Option("-o", "--out", metavar="DIR", help="A folder for tables and videos.")],
    target: options.Target = None,
    destination: options.Destination = None,
    randomize: options.Randomize = False,
    ranges: options.RangesFile = None,
    episodes: Annotated[int, typer.Option(metavar="N", help="For each policy, scene and task.")] = 50,
    seed: Annotated[int, typer.Option(metavar="S", help="Decides the episodes' starts.")] = 0,
    workers: options.EvalWorkers = None,
    ray: options.Ray = False,
    timeout: options.Timeout = 60.0,
    videos: Annotated[int, typer.Option(metavar="N", help="For each policy, scene and task.")] = 1,
    real_starts: Annotated[
        int, typer.Option(metavar="N", help="Starts of each scene and task on the sheet for real trials.")
    ] = 10,
    horizon: options.Horizon = None,
    assume_unchanged: AssumeUnchanged = False,
) -> None:
    """Rank policies on the same seeded episodes. Run it again to resume."""
    from simbridge.batches.discovery import discover_scenes
    from simbridge.evaluation.evaluate import evaluate_into
    from simbridge.evaluation.evaluator import EvaluationConfig
    from simbridge.evaluation.journal import get_journal_path
    from simbridge.policies.names import parse_policy_arguments

    out, varied = out.expanduser().resolve(), ranges or randomize
    plan = EvaluationConfig(
        discover_scenes(scenes),
        task,
        parse_policy_arguments(policy),
        episodes,
        target=target,
        destination=destination,
        randomize=varied,
        seed=seed,
        workers=1 if workers is None and not ray else workers,
        ray=ray,
        timeout=timeout,
        horizon=horizon,
        assume_unchanged=assume_unchanged,
    )
    results, is_shown = evaluate_into(out, plan, videos, real_starts)
    if is_shown:
        logger.info("Wrote the tables and report.html to %s", out)
    print(results)
    if not any(episode.is_complete for episode in results.episodes):
        kept = "" if is_shown else f" The earlier results in {out} are unchanged."
        logger.warning("No episode was played to its end.%s", kept)
        raise typer.Exit(1)
    if results.faults():
        logger.warning("The results are incomplete. The same command plays the episodes that were left out.")
        raise typer.Exit(1)
    get_journal_path(out).unlink(missing_ok=True)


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
