"""The benchmarks behind `exlkit bench`. They are no part of the public Python API."""
