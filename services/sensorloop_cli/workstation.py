"""`init`: what the containers of compose.yaml need before they start. It can be run again."""

import datetime
import json
import os
import secrets
import socket
import stat
from collections.abc import Sequence
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from sensorloop.errors import Error, InvalidError, file_errors

DATA_FOLDERS = "recordings", "jobs", "reports"
STATE_FOLDERS = "secrets", "redis", "prometheus", "grafana"
PASSWORDS = "redis-password", "grafana-password", "token"
CERTIFICATE_DAYS = 3650


class Owner(NamedTuple):
    uid: int
    gid: int


def init(data: Path, state: Path, owner: Owner, gateway: str, hosts: Sequence[str]) -> None:
    """`gateway` is the URL that Prometheus is to scrape, and `hosts` go into the certificate."""
    scheme, _, target = gateway.partition("://")
    if scheme not in ("http", "https"):
        raise InvalidError(f"the gateway is http://HOST:PORT or https://HOST:PORT, not {gateway!r}")
    with file_errors(data):
        _prepare_data(data, owner)
    with file_errors(state):
        for name in STATE_FOLDERS:
            _take(state / name, owner)
        folder = state / "secrets"
        for name in PASSWORDS:
            if not _read(folder / name):
                _write(folder / name, secrets.token_hex(24).encode(), owner)
        password = _read(folder / "redis-password").strip()
        _write(
            folder / "redis.conf",
            b"requirepass %s\n" % json.dumps(password.decode()).encode(),
            owner,
        )
        _certify(folder, ["localhost", "127.0.0.1", socket.gethostname(), *hosts], owner)
        targets = [{"targets": [target], "labels": {"__scheme__": scheme}}]
        _write(state / "prometheus" / "targets.json", json.dumps(targets).encode(), owner)
    print(f"recordings go to {data / 'recordings'}, as user {owner.uid}")
    print("Grafana's user is admin; for the password, run:")
    print("  docker compose exec grafana cat /state/secrets/grafana-password")


def _prepare_data(data: Path, owner: Owner) -> None:
    """It may be a whole disk with others' files, so nothing that exists changes hands.

    The exception is the empty folder that Docker makes, as root, where there was none.
    """
    data.mkdir(parents=True, exist_ok=True)
    if data.stat().st_uid == 0 and not any(data.iterdir()):
        os.chown(data, *owner)
    for folder in data, *(data / name for name in DATA_FOLDERS):
        if not folder.exists():
            folder.mkdir()
            folder.chmod(0o755)
            os.chown(folder, *owner)
        status = folder.stat()
        needed = stat.S_IXOTH if folder == data else stat.S_IRWXO
        shift = 6 if status.st_uid == owner.uid else 3 if status.st_gid == owner.gid else 0
        if status.st_mode >> shift & needed != needed:
            theirs = f"SENSORLOOP_UID={status.st_uid} and SENSORLOOP_GID={status.st_gid}"
            cures = [f"set {theirs}"] * bool(status.st_uid) + [f"chown it to {owner.uid}"]
            raise Error(f"user {owner.uid} cannot use {folder}; {', or '.join(cures)}")


def _take(folder: Path, owner: Owner) -> None:
    """With all that is in it, since the owner may be another than at the last start."""
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o700)
    if (folder.stat().st_uid, folder.stat().st_gid) != owner:
        for path in *folder.rglob("*"), folder:
            os.chown(path, *owner, follow_symlinks=False)


def _certify(folder: Path, hosts: Sequence[str], owner: Owner) -> None:
    """A certificate that signs itself. One that has all the names is kept, as clients trust it."""
    names = [_general_name(host) for host in dict.fromkeys(hosts)]
    if (old := _read(folder / "tls.crt")) and _read(folder / "tls.key"):
        certificate = x509.load_pem_x509_certificate(old)
        has = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        if all(name in has for name in names):
            return
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "sensorloop")])
    builder = x509.CertificateBuilder(
        subject,
        subject,
        key.public_key(),
        x509.random_serial_number(),
        not_valid_before=now - datetime.timedelta(days=1),
        not_valid_after=now + datetime.timedelta(days=CERTIFICATE_DAYS),
    ).add_extension(x509.SubjectAlternativeName(names), critical=False)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    # A crash between the two must not leave a certificate beside another's key.
    (folder / "tls.crt").unlink(missing_ok=True)
    _write(
        folder / "tls.key", key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain), owner
    )
    _write(folder / "tls.crt", builder.sign(key, hashes.SHA256()).public_bytes(pem), owner)


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        if not host.isascii():
            raise InvalidError(f"the host name {host!r} has to be written in ASCII") from None
        return x509.DNSName(host.lower())


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def _write(path: Path, content: bytes, owner: Owner) -> None:
    draft = path.with_name(f"{path.name}.new")
    draft.unlink(missing_ok=True)
    with os.fdopen(
        os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_SYNC, 0o600), "wb"
    ) as file:
        os.fchown(file.fileno(), *owner)
        file.write(content)
    draft.replace(path)
