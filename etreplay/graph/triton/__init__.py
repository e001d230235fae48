"""Triton launches: their `source`, the `flow` through Inductor's kernels, and the `accesses` of others."""
