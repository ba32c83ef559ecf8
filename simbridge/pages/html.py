"""Render Jinja templates. A page embeds its styles and images, so it needs no network."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined


def format_centimeters(size: Iterable[float]) -> str:
    return " \N{MULTIPLICATION SIGN} ".join(f"{100 * side:.1f}" for side in size)


def _format_significant(value: float, digits: int = 3) -> str:
    """Round to significant digits, without scientific notation."""
    return np.format_float_positional(value, precision=digits, fractional=False, trim="-")


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _escape_markdown(value: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#~$!])", r"\\\1", str(value))


def write_page(path: Path, template: str, **values: object) -> None:
    path.write_text(render_template(template, **values), encoding="utf-8")


def render_template(template: str, **values: object) -> str:
    """Render a template, escaping every value for HTML or Markdown according to its file suffix."""
    is_markdown = template.endswith(".md")
    environment = Environment(
        loader=PackageLoader("simbridge.pages"),
        autoescape=not is_markdown,
        finalize=_escape_markdown if is_markdown else None,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "centimeters": format_centimeters,
        "significant": _format_significant,
        "counted": _format_count,
    }
    return environment.get_template(template).render(values)
