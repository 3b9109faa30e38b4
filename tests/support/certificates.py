"""Certificates for servers on loopback."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from cognition_protocols.sandbox.loopback import HOST


def write_self_signed_certificate(directory):
    """Write public.crt and private.key, the names that Neo4j expects, and return both paths."""
    key, now = rsa.generate_private_key(65537, 2048), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=test")
    address = x509.IPAddress(ipaddress.ip_address(HOST))
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=1))
        .add_extension(x509.SubjectAlternativeName([address]), critical=False)
        .sign(key, hashes.SHA256())
    )
    directory.mkdir(exist_ok=True)
    (directory / "public.crt").write_bytes(certificate.public_bytes(Encoding.PEM))
    (directory / "private.key").write_bytes(
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    )
    return directory / "public.crt", directory / "private.key"


def write_legacy_cluster_certificates(directory):
    """Write ca.crt, and an apiserver.crt and apiserver.key signed by it, to `directory`.

    The certificates have no key identifiers, like those of older Kubernetes releases.
    """
    now, issuer = datetime.now(UTC), x509.Name.from_rfc4514_string("CN=kubernetes")
    authority, server = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))

    def sign_certificate(name, key, extension):
        return (
            x509.CertificateBuilder(issuer, name, key.public_key(), x509.random_serial_number())
            .not_valid_before(now - timedelta(days=1))
            .not_valid_after(now + timedelta(days=1))
            .add_extension(extension, critical=True)
            .sign(authority, hashes.SHA256())
            .public_bytes(Encoding.PEM)
        )

    name = x509.Name.from_rfc4514_string("CN=kube-apiserver")
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(HOST))])
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "ca.crt").write_bytes(
        sign_certificate(issuer, authority, x509.BasicConstraints(True, None))
    )
    (directory / "apiserver.crt").write_bytes(sign_certificate(name, server, address))
    key = server.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    (directory / "apiserver.key").write_bytes(key)
