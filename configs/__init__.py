"""Ready recipes, found by their bare file names."""
