"""Functions of (model, guide, batch). No files and no loop."""
