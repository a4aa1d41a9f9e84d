"""The language model's layers, its KV cache, and the back ends that they run on."""
