"""The experiments behind the manual's tables. They use the library's public names alone."""
