"""Policies in the folders that `simbridge train` writes. The `learned` package implements them."""

from pathlib import Path

from reconstruct.runtime.hashing import hash_file, hash_value
from simbridge.parallel.file_transfer import FileBundle
from simbridge.policies.learned.spec import SPEC_FILE, WEIGHTS_FILE
from simbridge.policies.protocol import CallablePolicy, Fingerprint, Policy, PolicyLoader

POLICY_FILES = (SPEC_FILE, WEIGHTS_FILE)


def _load(folder: str) -> Policy:
    from simbridge.policies.learned.policy import load_policy  # It loads PyTorch.

    return CallablePolicy(load_policy(folder))


def _fingerprint(folder: str) -> Fingerprint:
    files = hash_value([hash_file(Path(folder).expanduser() / name) for name in POLICY_FILES])
    return Fingerprint(files, True, files)


LOADER = PolicyLoader(
    forms=("the folder of a trained policy",),
    matches=lambda source: Path(source).expanduser().is_dir(),
    load=_load,
    fingerprint=_fingerprint,
    bundle=lambda folder: ("", FileBundle(Path(folder).expanduser().absolute(), POLICY_FILES)),
    needs_isolation=False,
)
