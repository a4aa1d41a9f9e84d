"""What `batch`, `eval` and `train` share to go on after a stop: digests, a record of settings, and a lock."""
