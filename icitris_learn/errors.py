"""The learner's errors. Their messages name the cause and the remedy."""


class DataError(ValueError):
    """The data, a saved model or an option cannot be used."""


class TrainingError(RuntimeError):
    """Training went wrong, and produced no model."""
