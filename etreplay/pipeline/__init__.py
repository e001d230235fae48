"""The stages put together for one rank, from its files to its result. Start reading at `replay.py`."""
