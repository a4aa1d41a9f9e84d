"""Loading a model whose weights stay in 4 or 8 bits. docs/models.md describes them."""
