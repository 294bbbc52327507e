"""Run with `python -m benchmarks`. Every figure is a ratio of timings taken side by side."""
