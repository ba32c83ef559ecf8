"""The refusal of stored data in a format that this release does not know."""

from reconstruct.core.errors import InputError


class NewerFormatError(InputError):
    pass


def check_version(where: object, found: object, known: int) -> None:
    if isinstance(found, bool) or found != known:
        raise NewerFormatError(
            f"{where} has format_version {found!r:.20}, and this simbridge reads {known}. "
            "If a newer simbridge wrote it, upgrade."
        )
