"""Views for Jupyter. pandas and matplotlib are an extra, and are imported only when called for."""

from etreplay.report.notebook.dag import draw_graph
from etreplay.report.notebook.display import graph_html, inspection_html, result_html
from etreplay.report.notebook.plots import plot_result, plot_steps
from etreplay.report.notebook.tables import graph_table, inspection_table, result_table

__all__ = [
    "draw_graph",
    "graph_html",
    "graph_table",
    "inspection_html",
    "inspection_table",
    "plot_result",
    "plot_steps",
    "result_html",
    "result_table",
]
