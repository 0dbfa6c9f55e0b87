"""MinkowskiEngine checks its arguments with `assert`, and programs catch that."""


class UsageError(ValueError, AssertionError):
    """Tensors that do not belong together, or arguments that exclude each other."""
