"""Capture a trace that replays well."""
