"""A certificate authority for tests of TLS on loopback."""

import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


class Authority:
    """Its own certificate is `folder/name.crt`."""

    def __init__(self, folder, name="ca"):
        self._folder, self._name, self._key = folder, name, ec.generate_private_key(ec.SECP256R1())
        self.path = folder / f"{name}.crt"
        signs = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        self.path.write_bytes(self._sign(name, self._key, 1, x509.BasicConstraints(True, None), signs))

    def issue(self, common_name, stem=None, days=1):
        """The paths of a certificate, which is also good for 127.0.0.1, and of its key."""
        key, stem = ec.generate_private_key(ec.SECP256R1()), stem or f"{self._name}-{common_name}"
        paths = self._folder / f"{stem}.crt", self._folder / f"{stem}.key"
        names = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
        paths[0].write_bytes(self._sign(common_name, key, days, names))
        paths[1].write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        return paths

    def client(self, pair=None):
        """A context that believes this authority, and shows that certificate."""
        context = ssl.create_default_context(cafile=self.path)
        if pair:
            context.load_cert_chain(*pair)
        return context

    def _sign(self, name, key, days, *extensions):
        issuer, subject = (x509.Name([x509.NameAttribute(x509.OID_COMMON_NAME, each)]) for each in (self._name, name))
        now, serial = datetime.now(UTC), x509.random_serial_number()
        builder = x509.CertificateBuilder(
            issuer, subject, key.public_key(), serial, now - timedelta(days=9), now + timedelta(days=days)
        )
        for extension in (
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ):
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        return builder.sign(self._key, hashes.SHA256()).public_bytes(Encoding.PEM)
