"""`freeze`: snapshots for inference."""
