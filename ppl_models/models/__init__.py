"""A folder for each family of models. Each comes in by the same protocol as a user's."""
