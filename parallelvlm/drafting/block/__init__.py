"""The `block` drafter: DFlash, with the parts of DFlash 2 and DFlow."""
