"""Ways to look at what a kernel logs."""
