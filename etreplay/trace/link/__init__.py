"""Giving a trace's nodes the original's times and call sites."""
