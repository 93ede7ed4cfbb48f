"""A fitted GMVAE as a layer of another network, and the models that are made of it."""
