"""Settings in."""
