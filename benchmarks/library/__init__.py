"""`cubepy.kernels` beside its peers."""
