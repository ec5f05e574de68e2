"""The parts of iree-turbine that face `torch.compile`."""
