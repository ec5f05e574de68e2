"""The kernels that the exporter uses for a model's heavy operations. Private."""
