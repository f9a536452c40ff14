"""The exception for invalid user input."""


class InputError(ValueError):
    """An invalid file, value or option. The message names the cause and the remedy."""
