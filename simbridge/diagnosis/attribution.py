"""Which source best explains a real log: by how trials failed, by what was measured, and by when they failed.

Each fault, at each of some strengths, is a hypothesis that predicts the log. Bayes' rule weighs them. The
four sources and "none" are alike beforehand. A logged condition that goes with failure adds to its source.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy import stats
from scipy.special import betaln, gammaln, logsumexp

from simbridge.diagnosis.faults import CANDIDATE_FAULTS, REPEAT_TRIALS, RobotCheck
from simbridge.diagnosis.logs import Condition, RealLog
from simbridge.diagnosis.sensitivity import Sample, Sensitivity
from simbridge.rollout.episode import EPISODE_METRICS
from simbridge.rollout.failures import PHYSICAL_FAILURES

NO_SOURCE = "none"
FAULT_STRENGTHS = np.linspace(0.5, 2, 7)  # 1 is a fault's mild form, and 2 its severe one.

# A simulated fault is worth at most this many real trials of it, and each outcome gets a little in advance.
PRIOR_TRIALS, PSEUDOCOUNT = 12.0, 0.15
# How far a real measure may be from the simulated one anyway; and as a share of what a fault does to it.
MEASURE_TOLERANCES = {"tracking_error_rad": 0.002, "brightness": 3.0, "warmth": 2.0, "duration_s": 0.3}
EFFECT_TOLERANCE, STUDENT_T_DOF = 0.25, 4

MIN_NOTABLE_EVIDENCE = 3.0  # A Bayes factor, or a number of deviations.
MIN_CONFIDENT_CHANCE = 0.6
MAX_MISFIT_NATS = (
    8.0  # Natural logarithms by which the best hypothesis may fall short of the log's own shares.
)


@dataclass(frozen=True)
class Verdict:
    source: str  # Or `NO_SOURCE`, if the scene as stored explains the log best.
    chances: dict[str, float]  # By source, the likeliest first.
    fault: str | None
    evidence: list[str]
    check: RobotCheck | None
    doubts: list[str]
    explains: bool  # Whether the likeliest hypothesis also fits the log well.


@dataclass(frozen=True)
class _Signature:
    shares: np.ndarray  # Of success, and of each kind of failure.
    means: np.ndarray  # Of the measures in `MEASURE_TOLERANCES`.
    spreads: np.ndarray


@dataclass(frozen=True)
class _Hypothesis:
    source: str
    fault: str
    signature: _Signature
    prior: float


def list_missing_samples(sensitivity: Sensitivity) -> list[str]:
    """What infrastructure faults left too little of for a verdict. A source without samples never wins."""
    ranked = Counter(fault.source for fault in sensitivity.faults)
    lost = Counter(each.source for each in sensitivity.unranked if each.name != each.source)
    thin = [f"the faults of {source}" for source, count in lost.items() if count > ranked[source]]
    return ["the scene as stored"] * (not sensitivity.baseline.is_usable) + thin


def attribute_gap(log: RealLog, sensitivity: Sensitivity, as_logged: Mapping[str, Sample]) -> Verdict:
    """`as_logged` has, by source, episodes under the values that the log gives for it."""
    usual = _compute_signature(sensitivity.baseline)
    hypotheses = _list_hypotheses(usual, sensitivity, as_logged)
    links = {condition.name: _test_condition(condition, log.successes) for condition in log.conditions}
    scores = np.array(
        [_score_signature(log, each.signature, usual) + np.log(each.prior) for each in hypotheses]
    )
    totals = {}
    for source in dict.fromkeys(each.source for each in hypotheses):
        factors = [links[condition.name][0] for condition in log.conditions if condition.source == source]
        linked = np.logaddexp(0, logsumexp(factors) - np.log(len(factors))) - np.log(2) if factors else 0.0
        totals[source] = logsumexp(scores[[each.source == source for each in hypotheses]]) + linked
    whole = logsumexp(list(totals.values()))
    chances = {name: float(np.exp(totals[name] - whole)) for name in sorted(totals, key=lambda s: -totals[s])}
    source = next(iter(chances))
    own = [(score, each) for score, each in zip(scores, hypotheses, strict=True) if each.source == source]
    by_fault = {
        each.fault: logsumexp([s for s, other in own if other.fault == each.fault]) for _, each in own
    }
    fault = max(by_fault, key=by_fault.__getitem__)
    best = max(((score, each) for score, each in own if each.fault == fault), key=lambda pair: pair[0])[1]
    evidence = _describe_evidence(log, usual, best)
    evidence += [
        words
        for factor, words in sorted(links.values(), reverse=True)
        if factor > np.log(MIN_NOTABLE_EVIDENCE)
    ]
    explains = _fits_well(log, usual, best)
    doubts = _list_doubts(log, chances, explains)
    if source == NO_SOURCE:
        return Verdict(source, chances, None, evidence, None, doubts, explains)
    # Of the faults that are nearly as likely, the one that is quickest to check.
    checks = {suspect.name: suspect.check for suspect in CANDIDATE_FAULTS}
    likely = [name for name in by_fault if by_fault[name] > by_fault[fault] - np.log(2)]
    check = min(
        (checks.get(name, REPEAT_TRIALS) for name in [fault, *likely]), key=lambda check: check.minutes
    )
    return Verdict(source, chances, fault, evidence, check, doubts, explains)


def _compute_signature(sample: Sample) -> _Signature:
    """A policy's error is a failure of no known kind, as it is in a real log, and measures nothing."""
    complete = [episode for episode in sample.episodes if episode.is_complete]
    kinds = Counter(episode.physical_failure for episode in complete)
    failures = [kinds[name] + len(sample.errors) / len(PHYSICAL_FAILURES) for name in PHYSICAL_FAILURES]
    values = [[episode.gauges[name] for episode in complete] or [np.nan] for name in EPISODE_METRICS]
    values.append([len(e.actions) / e.control.rate for e in complete if e.success] or [np.nan])
    shares = np.array([sample.successes, *failures]) / len(sample.episodes)
    return _Signature(shares, *(np.array([reduce(own) for own in values]) for reduce in (np.mean, np.std)))


def _interpolate(one: _Signature, other: _Signature, share: float) -> _Signature:
    """Where only one has a measure, it stands for both."""
    pairs = zip(vars(one).values(), vars(other).values(), strict=True)
    return _Signature(*(np.where(np.isnan(a + b), np.fmax(a, b), a + share * (b - a)) for a, b in pairs))


def _list_hypotheses(
    usual: _Signature, sensitivity: Sensitivity, as_logged: Mapping[str, Sample]
) -> list[_Hypothesis]:
    found, counts = (
        [_Hypothesis(NO_SOURCE, NO_SOURCE, usual, 1.0)],
        Counter(fault.source for fault in sensitivity.faults),
    )
    for fault in sensitivity.faults:
        mild_sample, severe = fault.samples[0], _compute_signature(fault.samples[1])
        mild = (
            _compute_signature(mild_sample)
            if mild_sample and mild_sample.is_usable
            else _interpolate(usual, severe, 0.45)
        )
        prior = 1 / (counts[fault.source] * len(FAULT_STRENGTHS) * (1 + (fault.source in as_logged)))
        for strength in FAULT_STRENGTHS:
            ends = (usual, mild, strength) if strength <= 1 else (mild, severe, strength - 1)
            found.append(_Hypothesis(fault.source, fault.name, _interpolate(*ends), prior))
    return found + [
        _Hypothesis(source, f"the logged {source} conditions", _compute_signature(sample), 0.5)
        for source, sample in as_logged.items()
        if sample.is_usable
    ]


def _score_outcomes(log: RealLog, shares: np.ndarray) -> float:
    """Success against failure, and then the kinds of those failures that have one."""
    weights, kinds = (
        PRIOR_TRIALS * shares + PSEUDOCOUNT,
        np.array([log.failures.count(name) for name in PHYSICAL_FAILURES]),
    )
    won, lost = log.successes.sum(), (~log.successes).sum()
    fit = betaln(weights[0] + won, weights[1:].sum() + lost) - betaln(weights[0], weights[1:].sum())
    fit += gammaln(weights[1:].sum()) - gammaln(weights[1:].sum() + kinds.sum())
    return float(fit + (gammaln(weights[1:] + kinds) - gammaln(weights[1:])).sum())


def _compute_residuals(
    log: RealLog, signature: _Signature, usual: _Signature
) -> dict[str, tuple[float, float, float]]:
    """For each logged measure: its mean, how far that is off in deviations, and that deviation."""
    found = {}
    for index, (name, tolerance) in enumerate(MEASURE_TOLERANCES.items()):
        values = log.measures.get(name, np.full(len(log.successes), np.nan))
        values = values[~np.isnan(values) & (log.successes | (name in EPISODE_METRICS))]
        mean = signature.means[index] if np.isfinite(signature.means[index]) else usual.means[index]
        if len(values) and np.isfinite(usual.means[index]):
            # What varies between simulated episodes may be a direction, which in the real ones is fixed.
            spread = max(0.0, np.nan_to_num(signature.spreads[index]) - usual.spreads[index])
            parts = (
                tolerance,
                EFFECT_TOLERANCE * (mean - usual.means[index]),
                spread,
                values.std() / np.sqrt(len(values)),
            )
            deviation = float(np.linalg.norm(parts))
            found[name] = float(values.mean()), float(values.mean() - mean) / deviation, deviation
    return found


def _score_signature(log: RealLog, signature: _Signature, usual: _Signature) -> float:
    misses = _compute_residuals(log, signature, usual).values()
    return _score_outcomes(log, signature.shares) + sum(
        float(stats.t.logpdf(miss, STUDENT_T_DOF) - np.log(deviation)) for _, miss, deviation in misses
    )


def _test_condition(condition: Condition, successes: np.ndarray) -> tuple[float, str]:
    """The log Bayes factor for success depending on the condition, and the best split in words."""
    logged = np.array([bool(value) for value in condition.values])
    texts, won = np.array(condition.values)[logged], successes[logged]
    splits: dict[str, np.ndarray] = {}
    try:
        numbers = np.array([float(text.replace(",", ".")) for text in texts])
    except ValueError:
        splits = {f"is {text}": np.char.lower(texts) == text.lower() for text in np.unique(texts)}
    else:
        for edge in (
            np.unique(np.quantile(numbers, (0.25, 0.5, 0.75), method="lower")) if len(numbers) else ()
        ):
            splits[f"is above {edge:.3g}"] = numbers > edge

    def evidence(group: np.ndarray) -> float:
        return float(betaln(group.sum() + 1, (~group).sum() + 1))

    factors = {
        words: evidence(won[side]) + evidence(won[~side]) - evidence(won)
        for words, side in splits.items()
        if 0 < side.sum() < len(side)
    }
    if not factors:
        return 0.0, ""
    words = max(factors, key=factors.__getitem__)
    inside, outside = won[splits[words]], won[~splits[words]]
    return float(logsumexp(list(factors.values())) - np.log(len(factors))), (
        f"Where {condition.name} {words}, {inside.sum()} of {len(inside)} trials succeed, and elsewhere "
        f"{outside.sum()} of {len(outside)}."
        + " Its name does not tell its source."
        * (condition.source is None)
    )


def _describe_evidence(log: RealLog, usual: _Signature, best: _Hypothesis) -> list[str]:
    def against(as_stored: float, with_fault: float, form: str) -> str:
        sequel = "" if best.source == NO_SOURCE else f", and {with_fault:{form}} with {best.fault}"
        return f"Simulation gives {as_stored:{form}} as stored{sequel}."

    count, shares = len(log.successes), best.signature.shares
    found = [f"{log.successes.sum()} of {count} trials succeed. {against(usual.shares[0], shares[0], '.0%')}"]
    for kind, times in Counter(filter(None, log.failures)).most_common(2):
        index = 1 + PHYSICAL_FAILURES.index(kind)
        found.append(
            f"{times / count:.0%} end as {kind}. {against(usual.shares[index], shares[index], '.0%')}"
        )
    for name, (mean, miss, _) in _compute_residuals(log, usual, usual).items():
        index = list(MEASURE_TOLERANCES).index(name)
        words = against(usual.means[index], best.signature.means[index], ".3g")
        found.append(
            f"{name} is {mean:.3g}. {words}"
            if abs(miss) > MIN_NOTABLE_EVIDENCE
            else f"{name} is as simulated."
        )
    return found


def _fits_well(log: RealLog, usual: _Signature, best: _Hypothesis) -> bool:
    counts = np.array([log.successes.sum(), *(log.failures.count(name) for name in PHYSICAL_FAILURES)], float)
    counts[1:] += (len(log.successes) - counts.sum()) / len(PHYSICAL_FAILURES)
    shortfall = _score_outcomes(log, counts / counts.sum()) - _score_outcomes(log, best.signature.shares)
    misses = _compute_residuals(log, best.signature, usual).values()
    return shortfall <= MAX_MISFIT_NATS and all(
        abs(miss) <= 2 * MIN_NOTABLE_EVIDENCE for _, miss, _ in misses
    )


def _list_doubts(log: RealLog, chances: Mapping[str, float], explains: bool) -> list[str]:
    doubts = []
    if max(chances.values()) < MIN_CONFIDENT_CHANCE:
        doubts.append(f"The log does not settle it: {' and '.join(list(chances)[:2])} are both likely.")
    if not explains:
        doubts.append(
            "No single fault that was tried explains the log well. There may be several, or another."
        )
    lacking = [name for name in EPISODE_METRICS if name not in log.measures]
    if not any(log.failures) and not log.successes.all():
        lacking.insert(0, "failure")
    if lacking:
        doubts.append(f"Sources are told apart better if the log also has: {', '.join(lacking)}.")
    return doubts
