"""gatherops in place of DSVT's `ingroup_inds_cuda`."""

from torch import Tensor

from gatherops.compat._shared.buffers import fill
from gatherops.compat._shared.groups import ranks_in

__all__ = ["forward"]
SERVES_ANY_NAME = True


def forward(groups: Tensor, out: Tensor) -> None:
    """Each row's place in its group."""
    fill((out, ranks_in(groups)))
