"""The loader for policy sources of the form `FILE?options`, whose files are all ZIP archives."""

import zipfile
from collections.abc import Callable
from pathlib import Path
from urllib.parse import parse_qsl

from reconstruct.core.errors import InputError
from reconstruct.runtime.hashing import hash_file, hash_value
from simbridge.parallel.file_transfer import FileBundle
from simbridge.policies.options import TRUST_OPTION
from simbridge.policies.protocol import Fingerprint, Policy, PolicyLoader


def make_checkpoint_loader(
    members: set[str], open_checkpoint: Callable[[Path, str], Policy], is_self_contained: bool
) -> PolicyLoader:
    """Return the loader for one kind of archive.

    Args:
        members: The archive is of this kind if it holds a file with any of these names.
        open_checkpoint: Loads a policy from the file and the text of its options.
        is_self_contained: Whether the file alone determines the policy, even when its code is trusted.
    """

    def matches(source: str) -> bool:
        path = find_checkpoint(source)
        return path is not None and bool(members & _list_members(path))

    def load(source: str) -> Policy:
        path, query = _split_options(source)
        try:
            return open_checkpoint(path, query)
        except InputError:
            raise
        except Exception as error:  # Unpickling raises whatever the code in the file does.
            raise InputError(
                f"{path} cannot be loaded ({type(error).__name__}: {error!s:.150}). "
                "Check that it is whole, and that the code and versions which saved it are installed."
            ) from error

    def fingerprint(source: str) -> Fingerprint:
        path, query = _split_options(source)
        options = dict(parse_qsl(query))
        is_trusted = options.pop(TRUST_OPTION, "") == "true"
        if "normalize" in options:
            options["normalize"] = hash_file(Path(options["normalize"]).expanduser())
        files = hash_file(path)
        return Fingerprint(hash_value([files, options]), is_self_contained or not is_trusted, files)

    def bundle(source: str) -> tuple[str, FileBundle]:
        path, query = _split_options(source)
        return f"{path.name}?{query}", FileBundle(path.absolute().parent, (path.name,))

    return PolicyLoader(("a checkpoint file",), matches, load, fingerprint, bundle)


def find_checkpoint(source: str) -> Path | None:
    """Return the file that `source` names, or None if it does not exist or is a `.py` file."""
    path, _ = _split_options(source)
    return path if path.is_file() and path.suffix != ".py" else None


def _split_options(source: str) -> tuple[Path, str]:
    path, _, query = source.partition("?")
    return Path(path).expanduser(), query


def _list_members(path: Path) -> set[str]:
    """Return the names of the files in a ZIP archive, or an empty set for any other file."""
    try:
        if not zipfile.is_zipfile(path):
            return set()
        with zipfile.ZipFile(path) as archive:
            return {Path(member).name for member in archive.namelist()}
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise InputError(f"{path} is damaged ({error}). Copy it again.") from error
