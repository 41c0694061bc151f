"""Synthetic transcripts, models and servers, which the tests and the benchmarks share."""
