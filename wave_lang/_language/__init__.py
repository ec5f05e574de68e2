"""What `tkw` and `tkl` name, the tracing of a kernel, and the checks that name the user's line."""
