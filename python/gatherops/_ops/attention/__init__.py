"""Flash attention, on dense, variable-length and paged keys."""
