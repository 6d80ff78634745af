"""Small helpers that know nothing of kernels. They import nothing else of cubepy."""
