"""Benchmarks, with stock transformers as the baseline."""
