"""Self-contained HTML: whole pages, and fragments for notebooks."""

from etreplay.report.html.pages import document_fragment, render, result_page

__all__ = ["document_fragment", "render", "result_page"]
