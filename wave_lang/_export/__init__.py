"""From a PyTorch model to a VMFB."""
