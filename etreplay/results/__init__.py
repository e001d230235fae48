"""A replay's result, its warnings and its file format."""
