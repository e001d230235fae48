"""Held work, which keeps a whole step's length and overlap where a part of it does not run.

choice  which work is held
plan    its times and its waits, from the original's timeline
rows    what a result says of it
"""
