"""Compare like with like: a rate in one scene, or on one target, says little of the real rate in another."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from reconstruct.core.errors import InputError
from simbridge.correlation.rates import Rate, RateKey, pool_results
from simbridge.correlation.setups import SETUP_FIELDS, TrialSetup
from simbridge.tables.result_columns import OTHER_SIDE
from simbridge.tables.rows import join_first

SETUP_ADVICE = (
    "Evaluate the policies on what the real trials used. If only a name differs, correct it in the table."
)


def keep_shared_setups(rates: Mapping[RateKey, Rate], warnings: list[str]) -> dict[RateKey, Rate]:
    """Leave out results on a scene, target, destination or task version that the other side lacks.

    A policy with one side only is held to the setups that the others share, since it is judged by them.

    Raises:
        InputError: No policy is left with both results.
    """
    setups = {key: rate.list_setups() for key, rate in rates.items()}
    wanted: dict[RateKey, set[TrialSetup]] = {}
    shared_in_task: dict[tuple[str, str], set[TrialSetup]] = defaultdict(set)
    conflicts: dict[str, list[str]] = defaultdict(list)
    fields: Sequence[str] = SETUP_FIELDS
    if names := _find_two_names_of_one_scene(setups):
        fields = SETUP_FIELDS[1:]
        warnings.append(f"Taken as the same scene, since each side names only one: {names}.")
    for sim in (key for key in rates if key.domain == "sim" and key._replace(domain="real") in rates):
        real = sim._replace(domain="real")
        wanted[sim] = _find_compatible(setups[sim], setups[real], fields)
        wanted[real] = _find_compatible(setups[real], setups[sim], fields)
        if conflict := _describe_conflict(setups[sim], setups[real], fields):
            conflicts[conflict].append(f"{sim.policy!r} on {sim.task!r}")
            wanted[sim], wanted[real] = set(), set()
        for key in (sim, real):
            shared_in_task[key.domain, key.task] |= wanted[key]
    sentences = [f"{join_first(names)}, since {conflict}" for conflict, names in conflicts.items()]
    if not any(wanted.values()):
        raise InputError(f"The two sides cannot be compared for {join_first(sentences, 3)}. {SETUP_ADVICE}")
    warnings += [f"Left out of the figures: {sentence}. {SETUP_ADVICE}" for sentence in sentences]
    for key in rates.keys() - wanted.keys():
        others = shared_in_task[key.domain, key.task]
        wanted[key] = _find_compatible(setups[key], others, SETUP_FIELDS) or setups[key]
    return _keep_wanted(rates, wanted, warnings)


def _find_two_names_of_one_scene(setups: Mapping[RateKey, set[TrialSetup]]) -> str | None:
    """Where all results of each side name one scene, a folder's name may stand against a room's.

    A sheet that `eval` wrote has the name of its own scene's folder, so that name must match.
    """
    sim, real = (
        {setup for key, own in setups.items() if key.domain == side for setup in own} for side in OTHER_SIDE
    )
    simulated, measured = _collect_names(sim, "scene"), _collect_names(real, "scene")
    if len(simulated) != 1 or len(measured) != 1 or simulated == measured:
        return None
    if any(setup.is_from_eval for setup in real):
        return None
    return f"{_quote_names(sim, 'scene')} and {_quote_names(real, 'scene')}"


def _keep_wanted(
    rates: Mapping[RateKey, Rate], wanted: Mapping[RateKey, set[TrialSetup]], warnings: list[str]
) -> dict[RateKey, Rate]:
    kept, left_out = {}, defaultdict(list)
    for key, rate in rates.items():
        if not wanted[key]:
            continue
        kept[key] = rate
        if others := rate.list_setups() - wanted[key]:
            trials = [trial for trial in rate.outcomes if trial.setup in wanted[key]]
            summaries = [summary for summary in rate.summaries if summary.setup in wanted[key]]
            kept[key] = pool_results(trials, summaries, rate.place)
            left_out[key.domain, key.task, _describe_others(others, wanted[key])].append(repr(key.policy))
    warnings += [
        f"Only what both sides have is compared. Left out of {task!r}: the {side} trials {which}, "
        f"of {join_first(policies)}."
        for (side, task, which), policies in left_out.items()
    ]
    return kept


def _find_compatible(
    setups: Collection[TrialSetup], others: Collection[TrialSetup], fields: Sequence[str]
) -> set[TrialSetup]:
    return {setup for setup in setups if any(not setup.find_conflicts(other, fields) for other in others)}


def _describe_conflict(
    sim: Collection[TrialSetup], real: Collection[TrialSetup], fields: Sequence[str]
) -> str | None:
    """Why a policy's two sides cannot be compared, or None if they can."""
    shared = _find_compatible(sim, real, fields), _find_compatible(real, sim, fields)
    if not shared[0]:
        found = {field for one in sim for other in real for field in one.find_conflicts(other, fields)}
        differing = [
            field for field in fields if field in found and (field != "instruction" or len(found) == 1)
        ]
        return " and ".join(_describe_field(sim, real, field) for field in differing)
    for field in fields:
        is_stated = all(setup.list_names(field) for side in shared for setup in side)
        if is_stated and _collect_names(shared[0], field) != _collect_names(shared[1], field):
            return f"{_describe_field(*shared, field)}, in a row that sums them up (give episodes.csv)"
    return None


def _describe_field(sim: Collection[TrialSetup], real: Collection[TrialSetup], field: str) -> str:
    simulated, measured = _quote_names(sim, field), _quote_names(real, field)
    return f"the {field} is {simulated} in simulation and {measured} in the real trials"


def _describe_others(others: Collection[TrialSetup], kept: Collection[TrialSetup]) -> str:
    differing = (
        field for field in SETUP_FIELDS if _collect_names(others, field) - _collect_names(kept, field)
    )
    field = next(differing, "scene")
    return f"{'in' if field == 'scene' else f'with the {field}'} {_quote_names(others, field)}"


def _collect_names(setups: Collection[TrialSetup], field: str) -> set[str]:
    return {name for setup in setups for name in setup.list_names(field)}


def _quote_names(setups: Collection[TrialSetup], field: str) -> str:
    return ", ".join(map(repr, sorted({name for setup in setups for name in getattr(setup, field)})))
