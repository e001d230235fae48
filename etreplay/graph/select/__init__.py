"""Choosing the step, and the calls in it that a replay makes."""
