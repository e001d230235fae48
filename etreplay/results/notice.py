"""Warnings, kept as values so that they reach result files and gates."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Notice:
    """One reason to doubt a result. `code` is stable; `message` is for people."""

    code: str
    message: str
