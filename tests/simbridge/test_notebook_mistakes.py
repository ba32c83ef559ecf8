"""Test the errors that a notebook user gets for a mistyped name or an outdated scene object."""

from contextlib import closing

import pytest

import reconstruct
import simbridge
from reconstruct.physics.bullet import Client
from tests.simbridge.scenes import Thing, block, write_scene


@pytest.fixture
def folder(tmp_path):
    return write_scene(tmp_path / "scene", {"box": Thing(block(0.06, 0.04, 0.08), (0, 0))})


@pytest.mark.parametrize("package", [simbridge, reconstruct])
def test_tab_completion_lists_the_public_names(package):
    assert set(package.__all__) <= set(dir(package))


def test_renaming_an_unknown_object_suggests_a_known_one(folder):
    with pytest.raises(simbridge.InputError, match="Did you mean 'box'"):
        simbridge.edit(folder, {"objects": {"bxo": {"name": "mug"}}})


def test_a_scene_opened_before_a_rename_is_not_reported_as_damaged(folder):
    stale = simbridge.load_scene(folder, "cpu")
    simbridge.edit(stale, {"objects": {"box": {"name": "mug"}}})
    with pytest.raises(simbridge.InputError, match="has changed since it was opened"):
        simbridge.make_env(stale)
    with closing(Client.connect()) as client, pytest.raises(simbridge.InputError, match="has changed since"):
        stale.add_to(client.id)
