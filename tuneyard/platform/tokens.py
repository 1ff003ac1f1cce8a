"""Random ids and bearer tokens."""

import hashlib
import secrets

_ID_ALPHABET = "abcdefghijkmnpqrstuvwxyz23456789"


def new_id(prefix: str) -> str:
    return f"{prefix}_" + "".join(secrets.choice(_ID_ALPHABET) for _ in range(16))


def new_token(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(24)}"


def hash_token(token: str) -> str:
    """Tokens are long and random, so a fast hash is enough and can be looked up."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
