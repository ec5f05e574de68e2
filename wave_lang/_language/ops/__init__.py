"""The operations behind `tkw`."""
