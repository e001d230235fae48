"""Whether a finished replay counts as failed."""

from etreplay.results.model import Result


def strict_failure(result: Result) -> str | None:
    skipped = result.coverage.skipped
    if not skipped:
        return None
    first = skipped[0]
    return (
        f"--strict: {len(skipped)} op(s) of {result.trace.name} were skipped, "
        f"first node {first.node} ({first.name}): {first.reason}."
    )


def verify_failure(result: Result) -> str | None:
    mismatches = result.verification.mismatches if result.verification else []
    if not mismatches:
        return None
    first = mismatches[0]
    return (
        f"--verify: {len(mismatches)} mismatch(es) in {result.trace.name}, first the {first.what} of node "
        f"{first.node} ({first.name}): recorded {first.recorded}, replayed {first.replayed}."
    )
