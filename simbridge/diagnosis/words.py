"""What a log's free text says. Only whole words count: `attempt` is no temperature, and `white` no hit."""

import re

from simbridge.rollout.failures import PHYSICAL_FAILURES
from simbridge.tables.rows import to_column_name

_MOVED = (
    r"move[ds]?|movement|pos|pose|position|offset|shift(ed)?|angle|turned|rotation|tilt(ed)?|yaw|pitch|roll"
)

# What a condition's name says of its source, where it is not one of our settings. The first match counts.
SOURCE_PATTERNS = {
    "environment": r"clutter(ed)?|distract(or|ion)s?|backgrounds?|base|fixtures?|bump(s|ed)?|mount(s|ed|ing)?"
    rf"|(table)?cloth|cam(era)?( \w+)? ({_MOVED}|[xyz]|height)|({_MOVED}) cam(era)?",
    "camera": r"(day|sun|back)?light(s|ing)?|lux|lamps?|exposure|bright(ness)?|glare|shadows?|sun(ny)?"
    r"|cam(eras?)?|images?|blur(ry|red)?|white ?balance|fps|colou?r temp(erature)?",
    "motors": r"motors?|delay(s|ed)?|latency|lag|control(ler)?|speed|torques?|volt(s|age)?|battery"
    r"|temp(erature)?|joints?|servos?|gains?",
    "contact": r"friction|mass|weight|surfaces?|materials?|slip(pery)?|grip(per)?|wet(ness)?|(pay)?load|size"
    r"|fill(ed)?",
}

_NOT = (
    r"(never|no|not|cannot|without|(did|does|could|can|was|wo)n?t|(failed|fails|unable) to)"
    r"( quite| even| get)?"
)
_GRASP = r"grasp(s|ed|ing)?|grip(s|ped)?|grab(s|bed)?|pick(s|ed)?"
# These name a failure by what did not happen, or by a stage alone.
NEGATED_FAILURE_PATTERNS = {
    "never_reached": rf"{_NOT} reach(e[ds]|ing)?|out of reach|unreach(ed|able)|^reach(ing)?( fail(ed|ure))?$",
    "missed_grasp": rf"({_NOT}|miss(e[ds])?( the)?|bad|empty|failed) ({_GRASP})|{_NOT} close[ds]?"
    rf"|({_GRASP}) (miss(ed)?|fail(ed|ure)?)|^(grasp(ing)?|miss(e[ds])?( it|( the)? (object|target))?)$",
}
# These count unless they are denied.
FAILURE_PATTERNS = {
    "dropped": r"(drop|slip)(s|ped|ping|page)?|fell|falls?",
    "collided": r"collid(e[ds]?|ing)|collisions?|crash(e[ds])?|hit(s|ting)?",
    "timed_out": r"time[ds]? ?out|out of time|time limit|slow(ly)?|^time$",
}


def guess_source(column: str) -> str | None:
    return next(
        (
            source
            for source, pattern in SOURCE_PATTERNS.items()
            if _contains_words(pattern, _normalize_words(column))
        ),
        None,
    )


def parse_failure(text: str) -> str:
    """Empty, unless the text names one kind of failure and no other."""
    if to_column_name(text) in PHYSICAL_FAILURES:
        return to_column_name(text)
    words = _normalize_words(text)
    affirmed = re.sub(rf"\b{_NOT} \w+( out)?", "", words)
    kinds = [kind for kind, pattern in NEGATED_FAILURE_PATTERNS.items() if _contains_words(pattern, words)]
    kinds += [kind for kind, pattern in FAILURE_PATTERNS.items() if _contains_words(pattern, affirmed)]
    return kinds[0] if len(kinds) == 1 else ""


def _normalize_words(text: str) -> str:
    return " ".join(re.findall(r"[^\W\d_]+", re.sub("['\u2019]", "", text.lower())))


def _contains_words(pattern: str, words: str) -> bool:
    return bool(re.search(rf"\b({pattern})\b", words))
