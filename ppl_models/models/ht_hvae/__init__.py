"""HT-HVAE and HT-VAE. Start with model.py."""
