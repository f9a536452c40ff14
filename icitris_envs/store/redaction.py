"""Keeping the secrets in an environment's keyword arguments out of stored files."""

import functools
import hashlib
import json
import re
from typing import Any

from icitris_envs import ENV_IDS

REDACTED = "<redacted>"
_DIGEST_PATTERN = re.compile(r"<digest [0-9a-f]{8}>")
_CREDENTIAL_NAME = re.compile(
    r"pass(word|wd|code|phrase)|pwd|secret|token(?!s|iz)|credential|cookie"
    r"|(api|access|private).?key|(^|_)(pass|pin|auth|authorization|otp)(_|$)",
    re.IGNORECASE,
)
_AMBIGUOUS_NAME = re.compile(r"(key|code|id|account|serial)$", re.IGNORECASE)
_BUILT_IN_IDS = {env_id.partition(":")[2] for env_id in ENV_IDS.values()}


def redact_source(source: dict[str, Any]) -> dict[str, Any]:
    """Return `Layout.source` without the option values that could be secrets. Idempotent.

    The value of an option that is named like a credential is dropped, so a new password does not
    prevent appending. Any other value with a string in it, such as a URL, becomes a digest, so
    different environments still compare unequal. Built-in environments have no secret options.
    """
    if not isinstance(environment := source.get("environment"), dict):
        return source
    environment = dict(environment)
    if "options" in environment and environment.get("id") not in _BUILT_IN_IDS:
        environment["options"] = _redact_options(environment["options"])
    if "wrappers" in environment:
        wrappers = environment["wrappers"]
        environment["wrappers"] = [[name, _redact_options(options)] for name, options in wrappers]
    return source | {"environment": environment}


def _redact_options(options: dict[str, Any] | None) -> dict[str, Any] | None:
    return options and {name: _redact_value(name, value) for name, value in options.items()}


def _redact_value(name: str, value: Any) -> Any:
    if isinstance(value, bool | None) or (
        isinstance(value, str) and _DIGEST_PATTERN.fullmatch(value)
    ):
        return value
    if _CREDENTIAL_NAME.search(name):
        return REDACTED
    text = json.dumps(value, sort_keys=True)
    return _compute_digest(name, text) if '"' in text or _AMBIGUOUS_NAME.search(name) else value


@functools.lru_cache(maxsize=1024)
def _compute_digest(name: str, text: str) -> str:
    # A slow hash with a 32-bit result detects a changed value, and makes guessing it expensive.
    digest = hashlib.scrypt(text.encode(), salt=name.encode(), n=2**14, r=8, p=1, dklen=4)
    return f"<digest {digest.hex()}>"
