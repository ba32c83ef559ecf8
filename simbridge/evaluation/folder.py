"""An evaluation that goes into a folder, and on from where an earlier run into it was stopped."""

from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from reconstruct.errors import InputError
from reconstruct.staging import claimed
from simbridge.arguments import whole_number
from simbridge.evaluation.journal import journal_beside
from simbridge.evaluation.outputs import write_outputs
from simbridge.evaluation.results import Results
from simbridge.evaluation.runner import Evaluation
from simbridge.evaluation.sheet import spare_filled_sheets
from simbridge.evaluation.troupe import Refused, stop
from simbridge.policies.loading import is_ours


def evaluate_into(
    out: Path, plan: Evaluation, videos: int, real_starts: int, refused: Refused = stop
) -> Results:
    """The journal beside `out` stays. A folder that already shows these episodes is left alone."""
    whole_number("videos", videos, at_least=0)
    whole_number("real-starts", real_starts, at_least=0)
    isolate = not all(is_ours(str(source)) for source in plan.policies.values())
    with claimed(out, "evaluation") as claim:
        with closing(plan.arena(isolate, journal_beside(claim.out), refused)) as arena:
            if not (trials := plan.trials(arena)):
                raise InputError(f"No {'scene and task' if arena.drivers else 'policy'} is left to evaluate.")
            results = Results(arena.settings, arena.play(trials))
            made_from = {"trials": arena.digest(trials), "files": [videos, real_starts, version("simbridge")]}
            is_new = arena.played > 0
        earlier = claim.earlier()
        if is_new or not (earlier and earlier.made_from == made_from and earlier.is_complete_in(claim.out)):
            write_outputs(results, claim.draft, videos, real_starts)
            spare_filled_sheets(claim)
            claim.commit({} if results.errors() else made_from)
    return results
