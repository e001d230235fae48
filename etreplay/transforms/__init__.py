"""Functions from one Trace to another."""
