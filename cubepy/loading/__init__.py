"""`cubepy.load`: launches exported kernels, with no source and no compilation."""
