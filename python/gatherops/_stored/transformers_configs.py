"""Pickles of format version 1, whose configs name our attention, refer to this module."""


def keep_registered() -> None:
    """Such a model holds this function, so that unpickling it imports gatherops."""
