"""The failures that fairdyn explains to its user."""


class FairdynError(Exception):
    """A failure whose message is the whole explanation."""


class InputError(FairdynError, ValueError):
    """The job cannot start as given. Exit status 2."""


class CheckpointError(FairdynError):
    """One checkpoint cannot be scored, and trying again will not help."""


class FetchError(FairdynError):
    """A download failed, and may succeed later."""


class StoreError(FairdynError):
    """The results folder could not be read or written."""
