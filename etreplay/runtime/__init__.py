"""Run a Program in a mode, in this process, and time it."""
