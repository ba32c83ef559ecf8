"""The errors that are raised for input that cannot be used."""

import errno
from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Input that cannot be used. The message names the file, the value and the fix."""


class NewerFormatError(InputError):
    """Stored data has a format version that this release cannot read."""


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def unknown_name_error(kind: str, name: str, known: Iterable[str]) -> InputError:
    """Return the error for a name that is not in `known`. It suggests the closest name and lists them all."""
    choices = list(known)
    if not choices:
        return InputError(f"Unknown {kind} {name!r}: there is none to choose from.")
    nearest = get_close_matches(name, choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")


def check_version(where: object, stored: object, supported: int) -> None:
    """Raise `NewerFormatError` unless the format version stored in the file `where` is the supported one."""
    if isinstance(stored, bool) or stored != supported:
        raise NewerFormatError(
            f"{where} has format_version {stored!r:.20}, and this simbridge reads {supported}. "
            "If a newer simbridge wrote it, upgrade."
        )
