"""Verdicts on a new result against a base."""
