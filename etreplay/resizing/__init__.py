"""Making the trace of a step at another batch size or sequence length, from recordings at a few."""
