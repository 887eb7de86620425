"""Failures whose message is fit to show to an operator."""


class GuestinitError(Exception):
    """A command could not do its job."""


class ConfigError(GuestinitError):
    """The configuration, or an argument, is wrong."""


class UnconfirmedError(GuestinitError):
    """What would be mounted may be another volume or an older copy, and nobody has accepted it."""


class BusyError(GuestinitError):
    """A mount is in use, so a plain unmount was refused."""


class LockedError(GuestinitError):
    """A lock is held, and the change has to wait for a moment with none."""


class HungError(GuestinitError):
    """A child process passed its deadline, or an earlier one has not let go yet."""
