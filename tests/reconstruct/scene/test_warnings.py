import json
import re
from pathlib import Path

import pytest
from pydantic import ValidationError

from reconstruct.core import warnings
from reconstruct.core.warnings import BuildWarning
from reconstruct.scene.manifest import Quality

ROOT = Path(__file__).parents[3]
RECORDS = [BuildWarning("unstable_object", "Any wording.", "mug"), BuildWarning("a_later_code", "Blurred.")]


def store(records):
    return json.loads(Quality(warning_records=records).model_dump_json())


def test_the_sentences_are_stored_beside_the_records_and_both_are_read_back():
    stored = store(RECORDS)
    assert stored["warnings"] == ["Any wording.", "Blurred."]
    assert stored["warning_records"][0] == {
        "code": "unstable_object",
        "text": "Any wording.",
        "subject": "mug",
    }
    assert Quality.model_validate_json(json.dumps(stored)).warning_records == RECORDS
    assert store([])["warnings"] == [] and "warning_records" not in store([])


def test_a_sentence_that_is_deleted_from_the_file_takes_its_record_with_it():
    assert Quality.model_validate(store(RECORDS) | {"warnings": ["Blurred."]}).warning_records == RECORDS[1:]


@pytest.mark.parametrize(
    ("text", "code", "subject"),
    [
        (
            "my mug does not stay where it stands, so it is fixed. Scan it from all sides.",
            "unstable_object",
            "my mug",
        ),
        (
            "The convex decomposition of pot failed, so it collides as a coarser shape.",
            "coarse_collision",
            "pot",
        ),
        (
            "No place has room for the robot, so it touches the scene. Move it with `simbridge edit`.",
            "robot_placement",
            None,
        ),
        (
            "The robot cannot get above every object from any free place. It stands at the best one.",
            "robot_placement",
            None,
        ),
        ("Only 5% of pixels have depth.", "other", None),
    ],
)
def test_a_sentence_of_an_earlier_release_gets_its_code_and_subject(text, code, subject):
    assert Quality.model_validate({"warnings": [text]}).warning_records == [BuildWarning(code, text, subject)]


@pytest.mark.parametrize(
    "fields", [{"warnings": [3]}, {"warnings": "a"}, {"warnings": [], "warning_records": [{}]}]
)
def test_malformed_warnings_are_refused(fields):
    with pytest.raises(ValidationError):
        Quality.model_validate(fields)


def test_the_manual_lists_every_code():
    sources = [
        path.read_text() for name in ("reconstruct", "simbridge") for path in (ROOT / name).rglob("*.py")
    ]
    codes = set(re.findall(r'(?:BuildWarning|listing\.warn)\(\s*"(\w+)"', "".join(sources)))
    codes |= set(re.findall(r'(?m)^\w+_WARNING = "(\w+)"$', "".join(sources)))
    codes |= {code for name, code in vars(warnings).items() if name.isupper()}
    section = (ROOT / "docs" / "scene-format.md").read_text().split("### Warnings")[1].split("###")[0]
    assert set(re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|[^|]*", section)))) == codes
