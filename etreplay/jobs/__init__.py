"""Worker processes for repeats and ranks."""
