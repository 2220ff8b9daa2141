"""The tests, as a package so that the benchmark and the demo can import their harness."""
