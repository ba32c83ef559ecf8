"""Format text for the page. It is escaped HTML, because viser's Markdown can run code in a name."""

from html import escape

ERROR_COLOR, WARNING_COLOR = "#c92a2a", "#b35c00"


def format_text(*lines: str, color: str = "inherit") -> str:
    """Return HTML that shows each line literally, as a paragraph."""
    style = f"margin: 0 0.75em 0.4em; font-size: 0.8em; overflow-wrap: anywhere; color: {color}"
    return "".join(f'<p style="{style}">{escape(line)}</p>' for line in lines)
