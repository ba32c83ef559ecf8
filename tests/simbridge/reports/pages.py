"""Read a written page back."""

from base64 import b64decode
from dataclasses import dataclass, field
from html.parser import HTMLParser
from io import BytesIO

import numpy as np
from PIL import Image

NEVER_CLOSED = {"meta", "img"}


@dataclass
class Element:
    tag: str
    attributes: dict
    children: list = field(default_factory=list)

    def all(self, tag=None):
        found = []
        for child in self.children:
            if isinstance(child, Element):
                found += [child] * (tag in (None, child.tag)) + child.all(tag)
        return found

    def section(self, name):
        return next((each for each in self.all("section") if each.attributes.get("id") == name), None)

    def rows(self):
        """The text of each cell in the bodies of its tables."""
        rows = [row for body in self.all("tbody") for row in body.all("tr")]
        return [[cell.text for cell in row.all("th") + row.all("td")] for row in rows]

    def addresses(self):
        """All that it loads or links to, other than what it holds itself."""
        values = [each.attributes.get(key) for each in self.all() for key in ("src", "href", "poster")]
        return {value for value in values if value and not value.startswith(("data:", "#"))}

    @property
    def text(self):
        return " ".join(self._raw_text().split())

    @property
    def pixels(self):
        uri = self.attributes.get("src") or self.attributes["href"]
        return np.asarray(Image.open(BytesIO(b64decode(uri.partition(",")[2])))).astype(int)

    def _raw_text(self):
        return "".join(child if isinstance(child, str) else child._raw_text() for child in self.children)


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("document", {})]

    def handle_starttag(self, tag, attributes):
        element = Element(tag, dict(attributes))
        self.open[-1].children.append(element)
        if tag not in NEVER_CLOSED:
            self.open.append(element)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


def read_page(path):
    parser = _Parser()
    parser.feed(path.read_text(encoding="utf-8"))
    (document,) = parser.open
    return document
