"""The manual's examples, run in a folder that holds what the guide has made."""

import re
import shlex
import shutil
import subprocess
import sys
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import typer

import reconstruct
import simbridge
from reconstruct.core.pinhole import make_centered_intrinsics
from reconstruct.core.transforms import look_at
from reconstruct.runtime.config_files import read_toml
from reconstruct.splats.presets import QUALITY_PRESETS
from simbridge.batches.study_file import Study
from simbridge.cli.main import app
from simbridge.editing.corrections import Corrections
from simbridge.robots.description import RobotConfig
from tests.reconstruct import stages

ROOT = Path(__file__).parents[1]
GUIDE, PAGES = ROOT / "docs" / "guide.md", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CLI = typer.main.get_command(app)

# These come last on a command's line, and so override its own.
SMALL = {
    "collect": "--episodes 1 --image-size 16 --workers 1",
    "train": "--control-rate 4 --episodes 1 --steps 2 --image-size 32 "
    "--evaluations 1 --evaluation-episodes 1 --workers 1",
    "eval": "--episodes 1 --horizon 8 --videos 0 --real-starts 0",
}
# What is only parsed here, and has tests of its own.
NOT_RUN = {
    "a recording, or a model, of a real robot": r"calibrate (?!explore)|so101|my_runs|trials\.csv",
    "masks of the scan's frames": r"--masks",
    "a cluster, or someone to stop it": r"--ray|^view",
    "minutes": r"^(demo|diagnose|doctor|run|build scans)|--method|--splats|motion\.csv",
}
# The files of these pages name things that the guide has not made, so they are only read.
FORMS = {"batches.md": Study, "editing.md": Corrections, "robots.md": RobotConfig}


def blocks(page):
    """The language, the name of the file if it is one, and the text."""
    return re.findall(r"^```(\w+) ?(\S*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(text):
    lines = (shlex.split(line, comments=True) for line in text.replace("\\\n", " ").splitlines())
    return [words[1:] for words in lines if words[:1] == ["simbridge"]]


def runnable(text):
    return [words for words in commands(text) if not re.search("|".join(NOT_RUN.values()), " ".join(words))]


def play(page, names):
    """Write its files, and then run its examples in turn. `names` are those that its code takes as given."""
    for _, name, text in blocks(page):
        if name and page.name in FORMS:
            (path := Path("example.toml")).write_text(text)
            read_toml(path, FORMS[page.name])
        elif name:
            Path(name).write_text(text)
    for language, _, text in blocks(page):
        if language == "python":
            exec(compile(text, page.name, "exec"), names)
        for words in runnable(text):
            assert not CLI.main([*words, *SMALL.get(words[0], "").split()], standalone_mode=False), words


@contextmanager
def in_brief(folder):
    """Work in `folder`, with little training and one episode of each policy."""
    evaluate = simbridge.evaluate
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(sys, "path", list(sys.path))
        patch.setitem(
            QUALITY_PRESETS,
            "standard",
            replace(QUALITY_PRESETS["draft"], steps=20, max_splats=6000, longest_side=120),
        )
        patch.setattr(
            simbridge,
            "evaluate",
            lambda *given, **more: evaluate(*given, **more | {"episodes": 1, "horizon": 8}),
            False,
        )
        try:
            yield
        finally:
            sys.modules.pop("my_module", None)


@pytest.fixture(scope="module")
def guided(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    stages.write_scan(
        folder / "my_scan", [*stages.table(), stages.block((0.05, 0.04, 0.06))], stages.orbit(8)
    )
    with in_brief(folder):
        play(GUIDE, {})
    return folder


def test_the_guide_leads_from_a_scan_to_a_correlation(guided):
    result = simbridge.correlate(sim=guided / "ranking/episodes.csv", real=guided / "real.csv").to_dict()
    rates = {pair["policy"]: pair["sim"] for pair in result["pairs"]}
    assert (rates["expert"], rates["down"], len(rates)) == (1, 0, 3)
    assert all((guided / name / "report.html").exists() for name in ("my_scene", "ranking", "study"))


def has_examples(page):
    return any(language in ("python", "toml") or runnable(text) for language, _, text in blocks(page))


WITH_EXAMPLES = [page for page in PAGES if page != GUIDE and has_examples(page)]


@pytest.fixture(scope="module")
def given(guided):
    """What the examples' code takes to exist."""
    scene = simbridge.load_scene(guided / "my_scene")
    with closing(simbridge.make_env(scene, "lift", observations=["rgb_fixed", "rgb_wrist"])) as env:
        names = {"simbridge": simbridge, "reconstruct": reconstruct, "observation": env.reset(seed=0)[0]}
    names |= {
        "intrinsics": make_centered_intrinsics(200, 224, 224),
        "scene_from_camera": look_at((0.4, 0, 0.4), (0, 0, 0)),
    }
    return names | {
        "scene": scene,
        "act": lambda _: np.zeros((50, 7)),
        "poses": np.tile(np.eye(4), (2, 1, 1)),
    }


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.stem)
def test_the_examples_of_a_page_run(guided, given, tmp_path, page):
    lab = shutil.copytree(guided, tmp_path / "lab")
    for name in ("kitchen", "desk"):
        shutil.copytree(lab / "my_scene", lab / name)
    (lab / "both.csv").write_text("policy,task,domain,success_rate\na,lift,sim,0.5\na,lift,real,0.4\n")
    with in_brief(lab):
        play(page, dict(given))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_command_parses_and_every_link_leads_somewhere(page):
    for language, _, text in blocks(page):
        if language in ("sh", "bash"):
            assert subprocess.run(["bash", "-n"], input=text, text=True).returncode == 0
            assert all((ROOT / script).exists() for script in re.findall(r"scripts/\w+", text))
        for words in commands(text):
            command = CLI
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            command.make_context("simbridge", words)
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((\S+?)\)", page.read_text())):
        other = page.parent / target if target else page
        assert other.exists(), target
        titles = re.findall(r"^#+ (.*)", other.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles
        ]


def test_the_manual_lists_every_page_and_every_command():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])
    listing = (ROOT / "docs" / "commands.md").read_text()
    assert all(f"`{name}`" in listing for name in [*CLI.commands, *CLI.commands["calibrate"].commands])
