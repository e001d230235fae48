"""Kineto profiles."""
