"""Plain torch modules. Nothing here imports Pyro."""
