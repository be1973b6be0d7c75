"""The identity of a set of sources."""

import hashlib
from typing import Any


def fingerprint(sources: Any) -> str:
    """Digest the names and weights of a set of sources, in order."""
    digest = hashlib.sha256()
    for source in sources or ():
        digest.update(f"{source.name!r} {source.weights.numel()}".encode())
        digest.update(source.weights.detach().cpu().numpy().tobytes())
    return digest.hexdigest()
