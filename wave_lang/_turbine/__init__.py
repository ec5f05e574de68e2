"""iree-turbine's API: `CompiledModule`, `CustomOp`, `Launchable` and `Merger`."""
