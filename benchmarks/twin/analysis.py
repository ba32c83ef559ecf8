"""Compare the two sides' results with the aims that `protocol` states."""

from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks.success_rates import Outcomes, compute_rate, format_rate, group_outcomes, subtract_rates
from benchmarks.timing import Rows
from benchmarks.twin import protocol
from simbridge.correlation.correlate import correlate

COLUMNS = ["Figure", "Value (95% interval)", "Compared with", "Result"]

Episodes = Sequence[Mapping[str, Any]]


def compare_sides(simulated: Episodes, real: Episodes) -> Rows:
    """Yield a row for each aim, then the figures that have no aim, and then each policy's two rates."""
    sim_outcomes, real_outcomes = group_outcomes(simulated), group_outcomes(real)
    figures = _correlate_policies(sim_outcomes, real_outcomes, list(sim_outcomes))
    pearson, mmrv = figures["pearson"], figures["mmrv"]
    is_correlated = pearson is not None and pearson >= protocol.MIN_PEARSON
    yield ["r", _format_figure(figures, "pearson"), f"At least {protocol.MIN_PEARSON}", _judge(is_correlated)]
    is_ranked = mmrv <= protocol.MAX_MMRV
    yield ["MMRV", _format_figure(figures, "mmrv"), f"At most {protocol.MAX_MMRV}", _judge(is_ranked)]

    sides = [outcomes[protocol.FIXED_CAMERA_POLICY] for outcomes in (sim_outcomes, real_outcomes)]
    gap = subtract_rates(*sides)
    verdict = _judge(abs(gap.points) <= protocol.MAX_GAP_POINTS)
    if verdict == "Met" and max(map(compute_rate, sides)) < protocol.MIN_INFORMATIVE_RATE:
        verdict = "Not shown: the policy fails on both sides"
    yield [
        "The fixed-camera policy's gap in points",
        str(gap),
        f"Within {protocol.MAX_GAP_POINTS:g}",
        verdict,
    ]

    for name, metric in (("r", "pearson"), ("MMRV", "mmrv")):
        if ceiling := (figures["noise_ceiling"] or {}).get(metric):
            value = "{:.3f} ({:.3f} to {:.3f})".format(ceiling["median"], *ceiling["interval"])
            yield [f"{name} of a perfect simulator", value, "", ""]
    yield ["Bias", _format_figure(figures, "bias"), "", ""]
    among_cameras = _correlate_policies(sim_outcomes, real_outcomes, list(protocol.CAMERA_POLICIES))
    for name, metric in (("r", "pearson"), ("MMRV", "mmrv")):
        yield [f"{name} among the camera policies", _format_figure(among_cameras, metric), "", ""]
    for policy, outcomes in sim_outcomes.items():
        in_stand_in = real_outcomes[policy]
        yield [
            f"`{policy}` in simbridge",
            format_rate(outcomes),
            f"{format_rate(in_stand_in)} in the stand-in",
            f"{subtract_rates(outcomes, in_stand_in)} points",
        ]


def _correlate_policies(
    simulated: Mapping[str, Outcomes], real: Mapping[str, Outcomes], policies: Sequence[str]
) -> dict[str, Any]:
    sim_table, real_table = (
        [
            {"policy": name, "task": "lift", "successes": sum(side[name].values()), "trials": len(side[name])}
            for name in policies
        ]
        for side in (simulated, real)
    )
    return dict(correlate(sim=sim_table, real=real_table).to_dict()["tasks"]["lift"])


def _format_figure(figures: Mapping[str, Any], metric: str) -> str:
    if figures[metric] is None:
        return f"None: {figures['reasons'][metric]}"
    return "{:.3f} ({:.3f} to {:.3f})".format(figures[metric], *figures["intervals"][metric])


def _judge(is_met: bool) -> str:
    return "Met" if is_met else "Missed"
