"""Algorithm and bus bandwidth of collectives, as nccl-tests defines them."""

from etreplay.results.model import CollectiveRow, Result

# Each rank already holds one of the n chunks, so only the others cross a link.
_CHUNKED = frozenset({"all_gather", "reduce_scatter", "gather", "scatter", "all_to_all"})


def fill_bandwidth(result: Result) -> None:
    """Set the four bandwidths of every collective, in GB/s. Those without data or a time get None."""
    for row in result.collectives:
        row.algbw_gbps, row.busbw_gbps = _bandwidths(row, row.replay_us)
        row.original_algbw_gbps, row.original_busbw_gbps = _bandwidths(row, row.original_us)


def _bandwidths(row: CollectiveRow, time_us: float | None) -> tuple[float | None, float | None]:
    if not time_us or not row.bytes or row.kind == "barrier":
        return None, None
    bytes_per_gbps = time_us * 1e3
    return row.bytes / bytes_per_gbps, _bus_bytes(row) / bytes_per_gbps


def _bus_bytes(row: CollectiveRow) -> float:
    ranks = max(len(row.group), 1)
    if row.kind == "all_to_all" and row.sent_bytes is not None:
        return row.sent_bytes
    if row.kind == "all_reduce":
        return row.bytes * 2 * (ranks - 1) / ranks
    return row.bytes * (ranks - 1) / ranks if row.kind in _CHUNKED else row.bytes
