"""Giving the Trace of a profile what an Execution Trace has: overloads, results and dataflow."""
