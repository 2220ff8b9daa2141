"""Inputs, a float64 reference and a server, for the Python tests, the benchmark and the demo."""
