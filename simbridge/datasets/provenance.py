"""Record the versions of what produces a data set or a training run, so that a later run cannot mix two."""

from collections.abc import Mapping
from pathlib import Path

from reconstruct.core.errors import InputError
from reconstruct.runtime.hashing import digest_of, file_digest
from reconstruct.scene.reader import MANIFEST_NAME, files_of
from simbridge.policies.protocol import Stamp
from simbridge.rollout.settings import Setting


def describe_versions(setting: Setting, policies: Mapping[str, Stamp]) -> dict[str, str]:
    """Return digests of the scene with all of its files, of the task, and of each policy.

    Args:
        setting: The scene and the task.
        policies: The stamp of each policy, by its role, such as "policy" or "teacher".
    """
    config = setting.config
    names = files_of(config.folder, config.manifest)
    files = [file_digest(config.folder / name) for name in sorted(names) if name != MANIFEST_NAME]
    stamps = {"task": setting.task_fingerprint, **policies}
    digests = {f"{role}_digest": stamp.digest for role, stamp in stamps.items()}
    return {"scene_digest": digest_of([config.manifest_json, files]), **digests}


def check_verifiable(folder: Path, setting: Setting, policies: Mapping[str, Stamp]) -> None:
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
