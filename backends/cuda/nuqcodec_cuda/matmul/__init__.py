"""The host side of Y[M, N] = X[M, K] @ W[N, K].T: kernel selection, launch plans and their cache."""
