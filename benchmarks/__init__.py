"""The benchmarks that stay out of the wheel: other runtimes, and whole models."""
