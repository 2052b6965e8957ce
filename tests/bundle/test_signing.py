"""Signed release archives."""

import base64
import shutil
import sys
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

import npu_assets
from npu_assets.base.errors import BuildError
from npu_assets.base.files import sha256
from npu_assets.bundle.signing import PASSWORD_VARIABLE, sign, verify_signature
from npu_assets.config.load import load_config
from support.projects import TOY

PEM = serialization.Encoding.PEM


def write_keys(stem, key=None, password=None):
    key = key or ec.generate_private_key(ec.SECP256R1())
    locked = serialization.NoEncryption()
    if password:
        locked = serialization.BestAvailableEncryption(password)
    private, public = stem.with_suffix(".pem"), stem.with_suffix(".pub")
    private.write_bytes(key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, locked))
    public.write_bytes(
        key.public_key().public_bytes(PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    )
    return private, public


def test_a_release_is_signed_beside_the_same_archive_and_the_key_goes_nowhere(rebuilt, tmp_path):
    (private, public), (_, other) = write_keys(tmp_path / "ours"), write_keys(tmp_path / "other")
    archive, signature = rebuilt / "dist/toy.tar", rebuilt / "dist/toy.tar.sig"
    unsigned = sha256(archive)
    assert "has no signature" in rebuilt.cli(
        "verify", archive, "--public-key", public, succeeds=False
    )
    rebuilt.configure({"toy": TOY}, release=["toy"], signing_key=str(private))
    output = rebuilt.build("release")
    assert sha256(archive) == unsigned and not rebuilt.due("release") & {"sign", "publish"}
    assert "passed  signature" in rebuilt.cli("verify", archive, "--public-key", public)
    stock = [Path(sys.executable).with_name("model_signing"), "verify", "key", archive]
    assert rebuilt.run([*stock, "--signature", signature, "--public_key", public]).returncode == 0
    secret = private.read_text().splitlines()[1]
    assert secret not in output and rebuilt.run(["grep", "-rqF", "--", secret, "."]).returncode == 1

    with pytest.raises(BuildError, match="was not made with the key of"):
        npu_assets.verify(archive, public_key=other)
    moved = Path(shutil.copy(archive, tmp_path / "renamed.tar"))
    shutil.copy(signature, tmp_path / "renamed.tar.sig")
    assert npu_assets.verify(moved, public_key=public)[0].name == "signature"
    moved.write_bytes(moved.read_bytes()[:-1] + b"\1")  # padding, which no file's hash covers
    with pytest.raises(BuildError, match="not a signature of these bytes"):
        npu_assets.verify(moved, public_key=public)

    rebuilt.configure({"toy": TOY | {"runtime": {"htp_performance_mode": "balanced"}}})
    rebuilt.build("dist/toy.tar")
    assert not signature.exists()


def test_a_key_in_the_place_of_its_path_is_refused_and_never_quoted(tmp_path):
    pem = write_keys(tmp_path / "ours")[0].read_bytes()
    for text in (pem.decode(), base64.b64encode(pem).decode()):
        with pytest.raises(BuildError, match="This is the key itself") as refusal:
            load_config(overrides={"signing_key": text})
        assert text[40:70] not in str(refusal.value)


def test_a_key_that_cannot_sign_is_named_and_a_password_comes_from_a_variable(
    tmp_path, monkeypatch
):
    archive = tmp_path / "a.tar"
    archive.write_bytes(b"bytes")
    private, public = write_keys(tmp_path / "locked", password=b"sesame")
    wrong_kind, wrong_public = write_keys(
        tmp_path / "edwards", ed25519.Ed25519PrivateKey.generate()
    )
    for key in (private, public, wrong_kind, archive):
        with pytest.raises(BuildError, match="must be the private half of an elliptic-curve key"):
            sign(archive=archive, key=key, output=tmp_path / "a.tar.sig")
    monkeypatch.setenv(PASSWORD_VARIABLE, "sesame")
    sign(archive=archive, key=private, output=tmp_path / "a.tar.sig")
    verify_signature(archive, public)
    for key in (private, wrong_public):
        with pytest.raises(BuildError, match="is not the public half"):
            verify_signature(archive, key)
