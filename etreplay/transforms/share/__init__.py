"""A Trace without its data and its names."""
