"""Speed and memory beside the peers: `python -m benchmarks --help`.

A family is a public module here with a function `run(bench: harness.Bench)`.
"""
