"""Wave's helpers for benchmarks."""
