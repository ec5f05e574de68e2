"""Options, where iree-turbine has them."""
