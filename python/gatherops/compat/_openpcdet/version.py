"""gatherops in place of `pcdet.version`, which only OpenPCDet's build writes."""

__all__ = ["__version__"]

__version__ = "0.6.0+0000000"
