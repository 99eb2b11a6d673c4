"""Real photos and real networks, for the demo, the tests and the benchmarks."""
