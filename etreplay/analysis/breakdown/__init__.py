"""One result, summed and set beside its original."""
