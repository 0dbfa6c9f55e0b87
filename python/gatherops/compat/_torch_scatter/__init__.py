"""gatherops in place of `torch_scatter`. Its functions can be scripted, as the original's can."""

from gatherops.compat._torch_scatter import by_index, by_offsets, by_sorted_index, composite
from gatherops.compat._torch_scatter.by_index import *
from gatherops.compat._torch_scatter.by_offsets import *
from gatherops.compat._torch_scatter.by_sorted_index import *
from gatherops.compat._torch_scatter.composite import *

__all__: list[str] = ["__version__"]
__all__ += by_index.__all__
__all__ += by_offsets.__all__
__all__ += by_sorted_index.__all__
__all__ += composite.__all__

__version__ = "2.1.2"
