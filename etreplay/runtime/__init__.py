"""Run a Program in a mode, in this process, and time it. Nothing here knows a Trace or a Graph."""
