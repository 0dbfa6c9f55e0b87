"""gatherops in place of spconv 2. As in version 1, the layers are at the top level too."""

from gatherops.compat import _spconv
from gatherops.compat._spconv import *
from gatherops.compat._spconv import ops, pytorch
from gatherops.compat._spconv.pytorch import *

__all__ = ["ops"]
__all__ += _spconv.__all__
__all__ += pytorch.__all__
