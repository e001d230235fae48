"""The errors that are meant for people. Their text says where, what, and what to try."""


class EtreplayError(Exception):
    """Base of every error that etreplay raises on purpose."""


class InputError(EtreplayError):
    """Bad usage or bad input. The command line exits with 2."""


class ReplayError(EtreplayError):
    """The input was accepted, but the replay failed. The command line exits with 3."""
