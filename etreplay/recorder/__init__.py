"""Capture a trace that replays well. `etreplay.record` is in `recorder.py`."""
