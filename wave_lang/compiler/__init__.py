"""Options, the pipeline, the cache and the call to IREE. Private."""
