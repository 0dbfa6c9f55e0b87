"""`--small` shrinks every case, to rehearse a run on a slow device."""

_is_small = False


def set_small(is_small: bool) -> None:
    """For the cases that are built from now on."""
    global _is_small
    _is_small = is_small


def sized(full: int, small: int) -> int:
    """The size to use."""
    return min(full, small) if _is_small else full
