"""Compare like with like: a rate over three scenes says little of the real rate in one of them."""

from collections import defaultdict
from collections.abc import Mapping

from simbridge.correlation.rates import OTHER_SIDE, Key, Rate, counted
from simbridge.tables.rows import some


def in_shared_scenes(rates: Mapping[Key, Rate], warnings: list[str]) -> dict[Key, Rate]:
    """Without the trials in scenes that the other side lacks, for each policy whose sides share a scene.

    A policy with one side only is held to the scenes that the others share, since it is judged by them.
    Where no name matches, the sides are taken to call one place by two names.
    """
    scenes = {key: _scenes(rate) for key, rate in rates.items()}
    shared: dict[Key, set[str]] = {}
    of_task: dict[str, set[str]] = defaultdict(set)
    for key in rates:
        if (other := key._replace(domain=OTHER_SIDE[key.domain])) in rates:
            shared[key] = scenes[key].keys() & scenes[other].keys()
            of_task[key.task] |= shared[key]
    kept, left_out = dict(rates), defaultdict(list)
    for key, rate in rates.items():
        common = shared.get(key, of_task[key.task] & scenes[key].keys())
        if common and (others := [name for folded, name in scenes[key].items() if folded not in common]):
            trials = [trial for trial in rate.each if not trial.scene or trial.scene.casefold() in common]
            kept[key] = counted(trials, rate.place)
            left_out[key.domain, key.task, ", ".join(map(repr, sorted(others)))].append(repr(key.policy))
    warnings += [
        f"Only scenes that both sides have are compared. Left out of {task!r}: the {side} trials in {names}, "
        f"of {some(policies)}."
        for (side, task, names), policies in left_out.items()
    ]
    if apart := [
        f"{key.policy!r} on {key.task!r}"
        for key, common in shared.items()
        if key.domain == "sim" and of_task[key.task] and not common
        if scenes[key] and scenes[key._replace(domain="real")]
    ]:
        warnings.append(f"Compared although, unlike the others, its two sides share no scene: {some(apart)}.")
    return kept


def _scenes(rate: Rate) -> dict[str, str]:
    """Their names, by the same in one letter case."""
    return {name.casefold(): name for name in (rate.scene, *(trial.scene for trial in rate.each)) if name}
