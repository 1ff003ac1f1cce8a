"""Every route of the URL table, as the resolver has it."""

import re
from dataclasses import dataclass

from django.urls import get_resolver

METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")
_PARAMETER = re.compile(r"\(\?P<(\w+)>(?:[^()]|\([^()]*\))*\)|<(?:\w+:)?(\w+)>")


@dataclass(frozen=True)
class Route:
    text: str
    """Such as `/api/v1/jobs/{id}`."""
    methods: tuple[str, ...]

    @property
    def parameters(self):
        return re.findall(r"{(\w+)}", self.text)

    @property
    def noun(self):
        """The word before its first parameter."""
        return self.text.partition("/{")[0].rpartition("/")[2]

    def path_with(self, values):
        """None when a value is missing."""
        return self.text.format(**values) if all(values.get(name) for name in self.parameters) else None


def all_routes(patterns=None, prefix="/"):
    for pattern in get_resolver().url_patterns if patterns is None else patterns:
        text = prefix + _PARAMETER.sub(r"{\1\2}", str(pattern.pattern)).strip("^$")
        if hasattr(pattern, "url_patterns"):
            yield from all_routes(pattern.url_patterns, text)
        else:
            # A function may answer any method.
            view = getattr(pattern.callback, "view_class", None)
            yield Route(text, tuple(method for method in METHODS if view is None or hasattr(view, method.lower())))
