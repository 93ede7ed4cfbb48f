"""The engine's front: the model protocol, and fitting, scoring and storing any model."""
