"""Names that a drop-in lacks. Toolboxes import every operator, and call few."""

from collections.abc import Callable
from typing import Any, NoReturn

__all__: list[str] = []
SERVES_ANY_NAME = True


def stand_in(module: str, name: str, remark: str) -> Callable[..., NoReturn]:
    """A function that can be imported, and raises when it is called."""

    def lacking(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(
            f"{module}.{name} is not available: gatherops stands in for {module}, and lacks this "
            f"name. It needs a compiled copy of that library{remark}."
        )

    lacking.__name__ = lacking.__qualname__ = name
    return lacking
