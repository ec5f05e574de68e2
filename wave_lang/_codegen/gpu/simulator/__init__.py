"""Runs the MLIR of a GPU kernel on CPU tensors, and reports what would go wrong on a GPU.

It shares nothing with the emitter but that text: AMD's lane layouts are IREE's own, NVIDIA's are
written from its manual, and it decodes Hopper's descriptors and tensor maps for itself.
"""
