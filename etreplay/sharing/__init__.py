"""A copy of a trace that is fit to send away, made only of what is known to be harmless."""
