"""The Trace that another batch size or sequence length would give."""
