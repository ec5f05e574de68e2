"""The backend `wave` of `torch.compile`."""
