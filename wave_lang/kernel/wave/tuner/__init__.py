"""Wave's tuner, as a front for `tkw.tune`."""
