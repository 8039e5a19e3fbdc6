"""Benchmarks: `pytest bench/ --benchmark-only`. See docs/performance.md."""
