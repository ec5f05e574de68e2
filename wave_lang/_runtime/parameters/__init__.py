"""Weights that stay outside a VMFB, and the files that hold them."""
