"""The command: parsing and printing only."""
