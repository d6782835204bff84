"""Measures the speed, memory and accuracy of nodekin. `python -m benchmarks --help` lists the benchmarks."""
