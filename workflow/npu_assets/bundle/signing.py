"""A release archive is signed with the user's key, in the format of OpenSSF's model-signing.

Nothing here goes online. The library is an extra, so it is imported only where it is used.
"""

import base64
import os
from importlib.util import find_spec
from pathlib import Path

from npu_assets.base import files
from npu_assets.base.errors import BuildError

PASSWORD_VARIABLE = "NPU_ASSETS_KEY_PASSWORD"
SUFFIX = ".sig"
_KINDS = "an elliptic-curve key (P-256, P-384 or P-521) in a PEM file"


def locate_signature(archive: Path) -> Path:
    """Return where an archive's signature lies."""
    return archive.with_name(archive.name + SUFFIX)


def require_library() -> None:
    """Refuse to go on without the extra that signs and verifies."""
    if not find_spec("model_signing"):
        raise BuildError('Signatures need an extra. In the checkout, `pip install ".[signing]"`.')


def sign(*, archive: Path, key: Path, output: Path) -> None:
    """Write the signature of an archive. It differs each time, though the archive does not."""
    from cryptography.exceptions import UnsupportedAlgorithm
    from model_signing import signing

    password = os.environb.get(PASSWORD_VARIABLE.encode()) or None  # bytes, whatever its hints say
    try:
        config = signing.Config().use_elliptic_key_signer(private_key=key, password=password)
    except (ValueError, TypeError, AttributeError, UnsupportedAlgorithm):
        raise BuildError(  # without the cause, which could quote the key
            f"signing_key {key} cannot be used. It must be the private half of {_KINDS}. If it is"
            f" encrypted, and only then, put its password in {PASSWORD_VARIABLE}."
        ) from None
    config.sign(archive.absolute(), output)


def is_signature_of(signature: Path, sha256: str) -> bool:
    """Tell whether a signature names this digest. It says nothing of who made the signature."""
    try:
        statement = base64.b64decode(files.read_json(signature)["dsseEnvelope"]["payload"])
    except (BuildError, LookupError, TypeError, ValueError):
        return False
    return sha256.encode() in statement


def verify_signature(archive: Path, public_key: Path) -> None:
    """Refuse an archive unless the signature beside it is of its bytes, and by this key."""
    require_library()
    from cryptography.exceptions import UnsupportedAlgorithm
    from model_signing import verifying

    signature = locate_signature(archive)
    if not archive.is_file():
        raise BuildError(f"{archive} is no archive, and only those are signed. Name a dist/*.tar.")
    if not signature.is_file():
        raise BuildError(f"{archive} has no signature. Put {signature.name} beside it.")
    try:
        config = verifying.Config().use_elliptic_key_verifier(public_key=public_key)
    except (ValueError, TypeError, AttributeError, UnsupportedAlgorithm):
        raise BuildError(f"{public_key} is not the public half of {_KINDS}.") from None
    try:
        config.verify(archive.resolve(), signature)
    except Exception as error:  # the library's exceptions share no narrower base
        if is_signature_of(signature, files.sha256(archive)):
            cause = f"{signature} was not made with the key of {public_key}, or has been changed"
        else:
            cause = f"{signature} is not a signature of these bytes"
        raise BuildError(f"Do not trust {archive}: {cause}. Get both files again.") from error
