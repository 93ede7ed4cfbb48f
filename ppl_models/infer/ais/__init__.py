"""Annealed importance sampling: coordinates, a Gaussian to start from, and the chains."""
