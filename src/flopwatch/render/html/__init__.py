"""Pages that are one file each, with their style, script and data inside."""

from flopwatch.render.html.page import html_page
from flopwatch.render.html.shell import sections_page

__all__ = ["html_page", "sections_page"]
