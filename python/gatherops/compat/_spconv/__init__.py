"""gatherops in place of spconv 2."""

import enum

__all__ = ["SPCONV_VERSION_NUMBERS", "ConvAlgo", "__version__"]

# Exactly this form: OpenPCDet reads what follows "2." as a float.
__version__ = "2.3.8"
SPCONV_VERSION_NUMBERS = [2, 3, 8]


class ConvAlgo(enum.Enum):
    """Chooses among spconv's kernels. All give the same result, so all run ours."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2
