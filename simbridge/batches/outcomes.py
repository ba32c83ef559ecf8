"""The outcome of each build or step in a batch or a study, and the exit status that follows from them."""

import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, Self

from reconstruct.core.errors import InputError
from simbridge.core.credentials import redact
from simbridge.core.system_errors import explain_system_error

StepStatus = Literal["built", "up to date", "done", "passed over", "refused", "failed"]

EXIT_REFUSED, EXIT_FAILED = 2, 1


@dataclass(frozen=True)
class StepOutcome:
    name: str
    status: StepStatus
    reason: str = ""
    details: str = ""  # The traceback of an unexpected error.
    source: str | None = None
    folder: str | None = None  # Relative to the output folder.
    seconds: float = 0.0
    objects: int | None = None
    psnr_db: float | None = None
    perceptual_distance: float | None = None
    grade: str | None = None
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def from_error(cls, name: str, error: Exception) -> Self:
        if isinstance(error, InputError):
            return cls(name, "refused", redact(str(error)))
        if (advice := explain_system_error(error)) is not None:
            return cls(name, "failed", advice)
        message = redact(traceback.format_exception_only(error)[-1]).strip().partition("\n")[0][:300]
        return cls(name, "failed", message, redact("".join(traceback.format_exception(error))))

    @property
    def is_bad(self) -> bool:
        return self.status in ("refused", "failed")


def choose_exit_status(outcomes: Iterable[StepOutcome]) -> int:
    statuses = {outcome.status for outcome in outcomes}
    return EXIT_FAILED if "failed" in statuses else EXIT_REFUSED if "refused" in statuses else 0
