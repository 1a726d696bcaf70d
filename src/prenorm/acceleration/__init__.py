"""`accelerate`: our blocks on the modules of another library's model."""
