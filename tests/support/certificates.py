"""A private authority, and a certificate that it signed for 127.0.0.1."""

import datetime
import ipaddress
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM


class Certificate(NamedTuple):
    authority: str
    certificate: str
    key: str


def make_certificate(folder):
    authority_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)

    def sign(subject, public_key, *extensions):
        issuer, subject = map(x509.Name.from_rfc4514_string, ("CN=authority", f"CN={subject}"))
        builder = x509.CertificateBuilder(
            issuer, subject, public_key, x509.random_serial_number(), now - day, now + day
        )
        for extension in (
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(public_key),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(authority_key, hashes.SHA256()).public_bytes(PEM)

    signs_certificates = x509.KeyUsage(*[False] * 5, True, True, False, False)
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    contents = {
        "authority.pem": sign(
            "authority",
            authority_key.public_key(),
            x509.BasicConstraints(True, None),
            signs_certificates,
        ),
        "certificate.pem": sign("dashboard", key.public_key(), loopback),
        "key.pem": key.private_bytes(
            PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ),
    }
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    return Certificate(*(str(folder / name) for name in contents))
