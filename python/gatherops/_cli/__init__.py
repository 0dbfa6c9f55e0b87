"""The commands of `python -m gatherops`."""
