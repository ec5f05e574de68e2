"""Hands groups of a graph's nodes to the library's kernels."""
