"""The operators that a block is made of, once for each kind of device."""
