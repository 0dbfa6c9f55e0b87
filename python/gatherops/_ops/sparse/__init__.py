"""Kernel maps, and the operators that run on them."""
