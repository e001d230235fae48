"""Replaying from a Kineto profile alone."""
