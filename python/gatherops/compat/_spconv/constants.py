"""The settings of spconv that model code reads or writes. Writing one changes nothing."""

__all__ = ["ALL_WEIGHT_IS_KRSC", "FILTER_HWIO", "SPCONV_USE_DIRECT_TABLE"]

ALL_WEIGHT_IS_KRSC = True
FILTER_HWIO = False
SPCONV_USE_DIRECT_TABLE = True
