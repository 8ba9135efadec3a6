"""Example models and inputs, for tests, benchmarks and the demo."""
