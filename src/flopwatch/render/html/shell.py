"""Fills a template of `assets/` and inlines its style, script and data."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from flopwatch.render.document import Section, as_text, printable
from flopwatch.version import __version__


def render_page(
    template: str, *, title: str, data: Any, styles: Sequence[str] = (), scripts: Sequence[str] = (), **context: Any
) -> str:
    """`template` extends "shell.html". The scripts run in order after `shell.js`, and find `data` in `DATA`."""
    return (
        _environment()
        .get_template(template)
        .render(
            title=title,
            data=data,
            style=_inlined("shell.css", *styles),
            script=_inlined("shell.js", *scripts),
            version=__version__,
            **context,
        )
    )


def sections_page(title: str, sections: Sequence[Section]) -> str:
    """A page of plain sections, with no charts."""
    return render_page("sections.html", title=title, data={}, sections=sections)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    # The tojson filter escapes "<", so no name can close the script element that holds the data.
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters["as_text"] = as_text
    return environment


def _inlined(*names: str) -> Markup:
    return Markup("\n".join(map(_asset, names)))


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")
