"""Policies in the folders that `simbridge train` writes. The `learned` package implements them."""

from pathlib import Path

from reconstruct.runtime.hashing import digest_of, file_digest
from simbridge.parallel.file_transfer import FileBundle
from simbridge.policies.callables import CallablePolicy
from simbridge.policies.learned.spec import SPEC_FILE, WEIGHTS_FILE
from simbridge.policies.protocol import Policy, PolicyLoader, Stamp

FILES = (SPEC_FILE, WEIGHTS_FILE)


def _load(folder: str) -> Policy:
    from simbridge.policies.learned.policy import load_policy  # It loads PyTorch.

    return CallablePolicy(load_policy(folder))


def _fingerprint(folder: str) -> Stamp:
    files = digest_of([file_digest(Path(folder).expanduser() / name) for name in FILES])
    return Stamp(files, True, files)


LOADER = PolicyLoader(
    forms=("the folder of a trained policy",),
    matches=lambda source: Path(source).expanduser().is_dir(),
    load=_load,
    fingerprint=_fingerprint,
    bundle=lambda folder: ("", FileBundle(Path(folder).expanduser().absolute(), FILES)),
    needs_isolation=False,
)
