"""Benchmarking each distinct call of a trace alone."""
