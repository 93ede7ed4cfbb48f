"""The Gaussian-mixture VAE, and its use as a layer of another network."""
