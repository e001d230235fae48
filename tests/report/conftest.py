import pytest

from etreplay.core.notice import Notice
from etreplay.results.model import Mismatch, ModuleRow, Skip, Substitution, Verification
from tests.report.browsing import browser, visit  # noqa: F401
from tests.results.build import HOSTILE, training_result


@pytest.fixture
def hostile():
    """A result with HOSTILE in every place where a trace's text can be."""
    result = training_result(ranks=2, name=HOSTILE)
    result.step.samples_ms *= 3
    result.trace.name = result.original.device = result.original.source = HOSTILE
    result.settings |= {"mode": HOSTILE, HOSTILE: HOSTILE}
    result.collectives[0].kind = HOSTILE
    for row in result.ops[:9]:
        row.shapes, row.phase, row.scope = HOSTILE, HOSTILE, [HOSTILE]
        row.module = row.module_class = row.source = HOSTILE
    result.modules = [ModuleRow(HOSTILE, HOSTILE)]
    result.memory.by_module = {HOSTILE: 1 << 20}
    result.coverage.ops += 1
    result.coverage.skipped.append(Skip(0, 1, HOSTILE, HOSTILE))
    result.coverage.substitutions.append(Substitution(0, 1, HOSTILE, HOSTILE))
    result.verification = Verification([Mismatch(0, 1, *[HOSTILE] * 4)], [], [HOSTILE])
    result.plan = {"summary": [HOSTILE] * 2, "breaks": [{"node": 1, "name": HOSTILE, "reason": HOSTILE}]}
    result.warnings = [Notice(HOSTILE, text) for text in (HOSTILE, "# a", "1. b", "- c", "    d", "![e](f)")]
    return result
