"""A model with its guide and history: fitted, saved and loaded."""
