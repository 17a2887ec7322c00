"""Speed, memory and accuracy on fixed workloads. Run `python -m benchmarks --help`."""
