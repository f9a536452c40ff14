"""Finding a model's observations among the entries of a `Dict` observation."""

from collections.abc import Mapping

from icitris_learn.errors import DataError


def find_observation_key(
    shapes: Mapping[str, tuple[int, ...] | None], expected_shape: tuple[int, ...], key: str | None
) -> str:
    """Return `key`, or else the only key whose entry has `expected_shape`, in any channel order."""
    if key is not None:
        if key not in shapes:
            raise DataError(f"the observations have no key {key!r}; choose from {list(shapes)}")
        return key
    accepted = [expected_shape]
    if len(expected_shape) == 3:
        accepted.append((expected_shape[2], *expected_shape[:2]))
    matches = [name for name, shape in shapes.items() if shape in accepted]
    if len(matches) != 1:
        raise DataError(
            f"the model encodes one entry of shape {expected_shape}, but {len(matches)} entries of "
            f"the Dict observation {dict(shapes)} have it; name the entry with `key`"
        )
    return matches[0]
