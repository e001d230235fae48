"""Inferring what a Kineto profile lacks to be a trace: overloads, results, and which tensor is which."""
