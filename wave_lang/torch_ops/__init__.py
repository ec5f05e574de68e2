"""Kernels as PyTorch operators. Private."""
