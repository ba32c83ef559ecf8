"""Attribute the sim-to-real gap in a real log to a source, by Bayesian model comparison.

Each fault, at each of several strengths, is a hypothesis that predicts the log's outcomes and measurements.
The four sources and "none" have equal priors. A logged condition that correlates with failure supports its
source.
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

# The Dirichlet prior: a simulated fault weighs as this many real trials, plus a pseudocount per outcome.
PRIOR_TRIALS, PSEUDOCOUNT = 12.0, 0.15
# A real measurement may differ from the simulated one by its tolerance, and by a share of the fault's effect.
MEASURE_TOLERANCES = {"tracking_error_rad": 0.002, "brightness": 3.0, "warmth": 2.0, "duration_s": 0.3}
EFFECT_TOLERANCE, STUDENT_T_DOF = 0.25, 4

MIN_NOTABLE_EVIDENCE = 3.0  # A Bayes factor, or a number of standard deviations.
MIN_CONFIDENT_CHANCE = 0.6
MAX_MISFIT_NATS = 8.0  # How far the best log likelihood may fall below a perfect fit's.


@dataclass(frozen=True)
class Verdict:
    source: str  # The likeliest gap source, or `NO_SOURCE` if the scene as stored explains the log best.
    chances: dict[str, float]  # By source, the likeliest first.
    fault: str | None
    evidence: list[str]
    check: RobotCheck | None
    doubts: list[str]
    explains: bool  # Whether the likeliest hypothesis also fits the log well.


@dataclass(frozen=True)
class _Signature:
    shares: np.ndarray  # The share of successes, then of each kind of failure.
    means: np.ndarray  # In the order of `MEASURE_TOLERANCES`.
    spreads: np.ndarray


@dataclass(frozen=True)
class _Hypothesis:
    source: str
    fault: str
    signature: _Signature
    prior: float


def list_missing_samples(sensitivity: Sensitivity) -> list[str]:
    """Name the baseline or gap sources that lost too many episodes to infrastructure faults to be judged."""
    ranked = Counter(fault.source for fault in sensitivity.faults)
    lost = Counter(response.source for response in sensitivity.unranked if response.name != response.source)
    undersampled = [f"the faults of {source}" for source, count in lost.items() if count > ranked[source]]
    return undersampled if sensitivity.baseline.is_usable else ["the scene as stored", *undersampled]


def attribute_gap(log: RealLog, sensitivity: Sensitivity, as_logged: Mapping[str, Sample]) -> Verdict:
    """Find the likeliest gap source. `as_logged` has, by source, episodes run with the logged parameters."""
    baseline = _compute_signature(sensitivity.baseline)
    hypotheses = _list_hypotheses(baseline, sensitivity, as_logged)
    links = {condition.name: _test_condition(condition, log.successes) for condition in log.conditions}
    scores = np.array([_score_signature(log, h.signature, baseline) + np.log(h.prior) for h in hypotheses])
    totals = {}
    for source in dict.fromkeys(h.source for h in hypotheses):
        factors = [links[condition.name][0] for condition in log.conditions if condition.source == source]
        linked = np.logaddexp(0, logsumexp(factors) - np.log(len(factors))) - np.log(2) if factors else 0.0
        totals[source] = logsumexp(scores[[h.source == source for h in hypotheses]]) + linked
    log_evidence = logsumexp(list(totals.values()))
    ranked = sorted(totals, key=lambda name: -totals[name])
    chances = {name: float(np.exp(totals[name] - log_evidence)) for name in ranked}
    source = next(iter(chances))
    candidates = [(score, h) for score, h in zip(scores, hypotheses, strict=True) if h.source == source]
    by_fault = {
        h.fault: logsumexp([s for s, other in candidates if other.fault == h.fault]) for _, h in candidates
    }
    fault = max(by_fault, key=by_fault.__getitem__)
    best = max(((score, h) for score, h in candidates if h.fault == fault), key=lambda pair: pair[0])[1]
    evidence = _describe_evidence(log, baseline, best)
    strongest_first = sorted(links.values(), reverse=True)
    evidence += [words for factor, words in strongest_first if factor > np.log(MIN_NOTABLE_EVIDENCE)]
    explains = _fits_well(log, baseline, best)
    doubts = _list_doubts(log, chances, explains)
    if source == NO_SOURCE:
        return Verdict(source, chances, None, evidence, None, doubts, explains)
    # Suggest the quickest check among the faults that are nearly as likely.
    checks = {candidate.name: candidate.check for candidate in CANDIDATE_FAULTS}
    likely = [name for name in by_fault if by_fault[name] > by_fault[fault] - np.log(2)]
    options = [checks.get(name, REPEAT_TRIALS) for name in [fault, *likely]]
    check = min(options, key=lambda check: check.minutes)
    return Verdict(source, chances, fault, evidence, check, doubts, explains)


def _compute_signature(sample: Sample) -> _Signature:
    """Summarize episodes as outcome shares and measurement statistics. Policy errors count as failures."""
    complete = [episode for episode in sample.episodes if episode.is_complete]
    kinds = Counter(episode.physical_failure for episode in complete)
    failures = [kinds[name] + len(sample.errors) / len(PHYSICAL_FAILURES) for name in PHYSICAL_FAILURES]
    values = [[episode.metrics[name] for episode in complete] or [np.nan] for name in EPISODE_METRICS]
    values.append([len(e.actions) / e.control.rate for e in complete if e.success] or [np.nan])
    shares = np.array([sample.successes, *failures]) / len(sample.episodes)
    return _Signature(shares, *(np.array([reduce(own) for own in values]) for reduce in (np.mean, np.std)))


def _interpolate(one: _Signature, other: _Signature, share: float) -> _Signature:
    """Interpolate linearly between two `_Signature`s. A value that is NaN in one is taken from the other."""
    pairs = zip(vars(one).values(), vars(other).values(), strict=True)
    return _Signature(*(np.where(np.isnan(a + b), np.fmax(a, b), a + share * (b - a)) for a, b in pairs))


def _list_hypotheses(
    baseline: _Signature, sensitivity: Sensitivity, as_logged: Mapping[str, Sample]
) -> list[_Hypothesis]:
    hypotheses = [_Hypothesis(NO_SOURCE, NO_SOURCE, baseline, 1.0)]
    counts = Counter(fault.source for fault in sensitivity.faults)
    for fault in sensitivity.faults:
        mild_sample, severe = fault.samples[0], _compute_signature(fault.samples[1])
        mild = _interpolate(baseline, severe, 0.45)
        if mild_sample and mild_sample.is_usable:
            mild = _compute_signature(mild_sample)
        prior = 1 / (counts[fault.source] * len(FAULT_STRENGTHS) * (1 + (fault.source in as_logged)))
        for strength in FAULT_STRENGTHS:
            ends = (baseline, mild, strength) if strength <= 1 else (mild, severe, strength - 1)
            hypotheses.append(_Hypothesis(fault.source, fault.name, _interpolate(*ends), prior))
    return hypotheses + [
        _Hypothesis(source, f"the logged {source} conditions", _compute_signature(sample), 0.5)
        for source, sample in as_logged.items()
        if sample.is_usable
    ]


def _score_outcomes(log: RealLog, shares: np.ndarray) -> float:
    """Return the Dirichlet-multinomial log likelihood of the log's successes and its kinds of failure."""
    weights = PRIOR_TRIALS * shares + PSEUDOCOUNT
    kinds = np.array([log.failures.count(name) for name in PHYSICAL_FAILURES])
    won, lost = log.successes.sum(), (~log.successes).sum()
    fit = betaln(weights[0] + won, weights[1:].sum() + lost) - betaln(weights[0], weights[1:].sum())
    fit += gammaln(weights[1:].sum()) - gammaln(weights[1:].sum() + kinds.sum())
    return float(fit + (gammaln(weights[1:] + kinds) - gammaln(weights[1:])).sum())


def _compute_residuals(
    log: RealLog, signature: _Signature, baseline: _Signature
) -> dict[str, tuple[float, float, float]]:
    """Return each logged measurement's mean, its standardized residual, and the standard deviation used."""
    residuals = {}
    for index, (name, tolerance) in enumerate(MEASURE_TOLERANCES.items()):
        values = log.measures.get(name, np.full(len(log.successes), np.nan))
        values = values[~np.isnan(values) & (log.successes | (name in EPISODE_METRICS))]
        mean = signature.means[index] if np.isfinite(signature.means[index]) else baseline.means[index]
        if len(values) and np.isfinite(baseline.means[index]):
            # A simulated fault's direction varies between episodes, but a real one's is fixed.
            spread = max(0.0, np.nan_to_num(signature.spreads[index]) - baseline.spreads[index])
            effect = EFFECT_TOLERANCE * (mean - baseline.means[index])
            standard_error = values.std() / np.sqrt(len(values))
            deviation = float(np.linalg.norm((tolerance, effect, spread, standard_error)))
            residuals[name] = float(values.mean()), float(values.mean() - mean) / deviation, deviation
    return residuals


def _score_signature(log: RealLog, signature: _Signature, baseline: _Signature) -> float:
    residuals = _compute_residuals(log, signature, baseline).values()
    scores = [float(stats.t.logpdf(residual, STUDENT_T_DOF) - np.log(std)) for _, residual, std in residuals]
    return _score_outcomes(log, signature.shares) + sum(scores)


def _test_condition(condition: Condition, successes: np.ndarray) -> tuple[float, str]:
    """Return the log Bayes factor that success depends on a condition, and a sentence that says how."""
    logged = np.array([bool(value) for value in condition.values])
    texts, won = np.array(condition.values)[logged], successes[logged]
    splits: dict[str, np.ndarray] = {}
    try:
        numbers = np.array([float(text.replace(",", ".")) for text in texts])
    except ValueError:
        splits = {f"is {text}": np.char.lower(texts) == text.lower() for text in np.unique(texts)}
    else:
        edges = np.quantile(numbers, (0.25, 0.5, 0.75), method="lower") if len(numbers) else ()
        for edge in np.unique(edges):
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
    sentence = (
        f"Where {condition.name} {words}, {inside.sum()} of {len(inside)} trials succeed, and elsewhere "
        f"{outside.sum()} of {len(outside)}."
    )
    if condition.source is None:
        sentence += " Its name suggests no source of error."
    return float(logsumexp(list(factors.values())) - np.log(len(factors))), sentence


def _describe_evidence(log: RealLog, baseline: _Signature, best: _Hypothesis) -> list[str]:
    def against(as_stored: float, with_fault: float, form: str) -> str:
        sequel = "" if best.source == NO_SOURCE else f", and {with_fault:{form}} with {best.fault}"
        return f"Simulation gives {as_stored:{form}} as stored{sequel}."

    count, shares = len(log.successes), best.signature.shares
    simulated = against(baseline.shares[0], shares[0], ".0%")
    sentences = [f"{log.successes.sum()} of {count} trials succeed. {simulated}"]
    for kind, times in Counter(filter(None, log.failures)).most_common(2):
        index = 1 + PHYSICAL_FAILURES.index(kind)
        simulated = against(baseline.shares[index], shares[index], ".0%")
        sentences.append(f"{times / count:.0%} end as {kind}. {simulated}")
    for name, (mean, residual, _) in _compute_residuals(log, baseline, baseline).items():
        index = list(MEASURE_TOLERANCES).index(name)
        words = against(baseline.means[index], best.signature.means[index], ".3g")
        is_notable = abs(residual) > MIN_NOTABLE_EVIDENCE
        sentences.append(f"{name} is {mean:.3g}. {words}" if is_notable else f"{name} is as simulated.")
    return sentences


def _fits_well(log: RealLog, baseline: _Signature, best: _Hypothesis) -> bool:
    counts = np.array([log.successes.sum(), *(log.failures.count(name) for name in PHYSICAL_FAILURES)], float)
    counts[1:] += (len(log.successes) - counts.sum()) / len(PHYSICAL_FAILURES)
    shortfall = _score_outcomes(log, counts / counts.sum()) - _score_outcomes(log, best.signature.shares)
    residuals = _compute_residuals(log, best.signature, baseline).values()
    measures_fit = all(abs(residual) <= 2 * MIN_NOTABLE_EVIDENCE for _, residual, _ in residuals)
    return shortfall <= MAX_MISFIT_NATS and measures_fit


def _list_doubts(log: RealLog, chances: Mapping[str, float], explains: bool) -> list[str]:
    doubts = []
    if max(chances.values()) < MIN_CONFIDENT_CHANCE:
        doubts.append(f"The log is inconclusive: {' and '.join(list(chances)[:2])} are both likely.")
    if not explains:
        doubts.append(
            "No single fault that was tried explains the log well. There may be several, or another."
        )
    lacking = [name for name in EPISODE_METRICS if name not in log.measures]
    if not any(log.failures) and not log.successes.all():
        lacking.insert(0, "failure")
    if lacking:
        doubts.append(f"These log columns would help to identify the source: {', '.join(lacking)}.")
    return doubts
