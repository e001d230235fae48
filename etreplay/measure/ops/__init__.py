"""Timing each distinct call alone."""
