"""Runs the PTX that a card would get, with the meanings that NVIDIA's manual gives it."""
