"""Runs a tile graph with PyTorch operations, which defines its meaning."""
