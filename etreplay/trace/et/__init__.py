"""Execution Trace JSON."""
