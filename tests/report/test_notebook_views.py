import io

import matplotlib.pyplot as plt
import networkx as nx
import pytest

from etreplay.core.errors import InputError
from etreplay.report import notebook
from etreplay.report.html import document_fragment
from etreplay.report.inspection import inspection_document
from etreplay.report.notebook import plots, tables
from etreplay.report.replay.summary import brief_document
from etreplay.results.inspection import Inspection, RankInspection
from tests.results.build import HOSTILE, result_of, training_result

PLOTS = ["timeline", "scatter", "differences", "costliest", "memory", "collectives", "steps"]
TABLES = ["ops", "differences", "costliest", "throughput", "critical_path", "collectives", "steps"]


@pytest.fixture(autouse=True)
def headless():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def chain(length, name="aten::mm"):
    graph = nx.DiGraph()
    graph.add_nodes_from(
        (n, {"name": name, "phase": "forward", "original_us": n % 50}) for n in range(length)
    )
    graph.add_edges_from(((n, n + 1) for n in range(length - 1)), hazard="read after write")
    return graph


@pytest.mark.parametrize("kind", PLOTS)
def test_plots_render_any_name_and_refuse_to_be_empty(kind, hostile):
    hostile.ops[0].name = hostile.settings["mode"] = r"$\nosuchcommand$"
    ax = plots.plot_result(hostile, kind)
    ax.figure.savefig(io.BytesIO(), format="svg")
    assert ax.has_data()
    with pytest.raises(InputError, match="nothing to plot"):
        plots.plot_result(result_of(samples=[]), kind)


@pytest.mark.parametrize("name", TABLES)
def test_tables_have_the_same_columns_when_empty(name):
    full = tables.result_table(training_result(ranks=2), name)
    empty = tables.result_table(result_of(samples=[]), name)
    assert len(full) > 0 == len(empty) and list(full.columns) == list(empty.columns)


def test_the_differences_add_up_to_the_ops():
    ops = tables.result_table(training_result())
    phases = tables.result_table(training_result(), "differences", by="phase")
    assert phases.delta_us.sum() == pytest.approx((ops.replay_us - ops.original_us).sum())


def test_fragments_escape_trace_text(hostile):
    inspection = Inspection(HOSTILE, "1", ranks=[RankInspection(0, op_mix={HOSTILE: 1})])
    fragments = map(document_fragment, [brief_document(hostile), inspection_document(inspection)])
    for html in [*fragments, notebook.graph_html(chain(3, HOSTILE))]:
        assert "&lt;img" in html and "<img" not in html and "\x1b" not in html


def test_a_graph_is_drawn_around_its_costliest_op_or_a_given_one():
    def nodes(ax):
        return sorted(int(text.get_text().split()[2][:-1]) for text in ax.texts if text.get_text())

    assert nodes(plots.draw_graph(chain(60), count=3)) == [48, 49, 50]
    assert nodes(plots.draw_graph(chain(60), around=0, count=3)) == [0, 1, 2]
    assert tables.graph_table(chain(3)).loc[2, "after"] == [1]
    with pytest.raises(InputError, match="from 0 to 59"):
        plots.draw_graph(chain(60), around=99)
