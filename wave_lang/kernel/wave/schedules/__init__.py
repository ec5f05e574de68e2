"""Ready-made manual schedules."""
