"""Errors that a rank reports to the supervisor, which imports no torch."""

from lockstep.protos.errors import StartupError


class LinkHangError(StartupError):
    """The first collective between GPUs failed in the way that broken peer-to-peer access does."""
