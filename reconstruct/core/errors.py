"""The error that means "this input was refused"."""

import errno
from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Input that cannot be used. The message names the file, the value and the fix."""


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def unknown_name_error(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The refusal for a name that is not one of `known`, listing those that are."""
    choices = list(known)
    if not choices:
        return InputError(f"Unknown {kind} {name!r}: there is none to choose from.")
    nearest = get_close_matches(name, choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")


class NewerFormatError(InputError):
    pass


def check_version(where: object, found: object, known: int) -> None:
    if isinstance(found, bool) or found != known:
        raise NewerFormatError(
            f"{where} has format_version {found!r:.20}, and this simbridge reads {known}. "
            "If a newer simbridge wrote it, upgrade."
        )
