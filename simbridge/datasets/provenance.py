"""Record the versions of what produces a data set or a training run, so that a later run cannot mix two."""

from collections.abc import Mapping
from pathlib import Path

from reconstruct.core.errors import InputError
from reconstruct.runtime.hashing import hash_file, hash_value
from reconstruct.scene.reader import MANIFEST_NAME, list_scene_files
from simbridge.policies.protocol import Fingerprint
from simbridge.rollout.settings import EnvSpec


def describe_versions(setting: EnvSpec, policies: Mapping[str, Fingerprint]) -> dict[str, str]:
    """Return digests of the scene with all of its files, of the task, and of each policy.

    Args:
        setting: The scene and the task.
        policies: The stamp of each policy, by its role, such as "policy" or "teacher".
    """
    config = setting.config
    names = list_scene_files(config.folder, config.manifest)
    files = [hash_file(config.folder / name) for name in sorted(names) if name != MANIFEST_NAME]
    stamps = {"task": setting.task_fingerprint, **policies}
    digests = {f"{role}_digest": stamp.digest for role, stamp in stamps.items()}
    return {"scene_digest": hash_value([config.manifest_json, files]), **digests}


def check_verifiable(folder: Path, setting: EnvSpec, policies: Mapping[str, Fingerprint]) -> None:
    """Refuse to add to earlier work in `folder` if equal digests do not prove that nothing has changed.

    Raises:
        InputError: The task or a policy is a server, or Python code that may load other files.
    """
    stamps = {"task": setting.task_fingerprint, **policies}
    if unknown := [f"the {role}" for role, stamp in stamps.items() if not stamp.is_complete]:
        raise InputError(
            f"{folder} holds earlier work, and {' and '.join(unknown)} may have changed since: what a server "
            "or Python code loads cannot be checked. Give --assume-unchanged to go on, or a new folder."
        )
