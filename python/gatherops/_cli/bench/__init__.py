"""The benchmark behind `python -m gatherops bench`."""
