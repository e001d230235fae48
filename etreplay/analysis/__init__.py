"""What follows from results: against the original, and against a baseline."""
