"""Watching the traced step, for the trace and for what PyTorch's observer leaves out."""
