"""Breadth checks that are too slow for CI: every operator sample, and many architectures."""
