"""The stored formats of modules and models."""
