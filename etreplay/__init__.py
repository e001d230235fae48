"""Replay PyTorch Execution Traces and compare the timings with the original."""
