"""Calls of kernels, their options, the cache, the tuner, and the call to IREE's compiler."""
