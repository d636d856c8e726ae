"""Each script timed against its TRL trainer. The method is in docs/benchmarks.md."""
