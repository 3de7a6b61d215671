"""The grid, every collective, and random numbers."""
