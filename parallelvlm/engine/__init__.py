"""Continuous batching with speculative decoding."""
