"""Bind operators, plan inputs, frees, streams and captures, and emit code."""
