"""What the tests share. The benchmarks import from here too."""
