"""When the original's work ran, on every rank, and what follows from that. It needs no torch.

model      the Timeline: spans, and what each waited for
build      builds one from the `streams` and the `threads` of each rank, the host's `waits`, the
           `stream_waits`, and the `meetings` of ranks in collectives
schedule   the one function that lays spans out from their lengths, and the critical path
activity   where a step went, and what bounds it
costs      the same call by call, for comparing two steps
late       the rank that the others wait for
what_if    the step with other lengths
spans      one step's ops, kernels and waits, for drawing
work_times what ops took without their waiting, for exports
explain    all of these, as plain data for a report
"""
