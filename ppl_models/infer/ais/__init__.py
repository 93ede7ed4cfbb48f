"""Annealed importance sampling. Begin reading at annealing.py."""
