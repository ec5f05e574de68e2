"""Runs a model's plan on one of PyTorch's GPUs, in PyTorch's memory and on its current stream."""
