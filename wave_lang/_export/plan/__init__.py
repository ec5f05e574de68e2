"""Once the target is known: kernels, packed weights, and which writes are in place."""
