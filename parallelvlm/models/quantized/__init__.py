"""Loading a model whose weights stay in 4 or 8 bits. docs/quantization.md describes them."""
