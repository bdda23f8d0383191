"""Token and certificate files, as people save and rotate them."""

import pytest

from berthd.model.formats.credentials import read_token, tls_context
from berthd.model.formats.errors import BadInput
from tests.support.certificates import Authority


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_token_is_read_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "token").write_text(" abc\r\n", encoding)
    assert read_token(tmp_path / "token") == "abc"


@pytest.mark.parametrize("content", ["", "SECRET more", "SECRET\nmore", "SECRETé"])
def test_a_file_that_is_not_one_token_is_refused_without_quoting_it(tmp_path, content):
    (tmp_path / "token").write_text(content)
    with pytest.raises(BadInput, match="not a token") as refusal:
        read_token(tmp_path / "token")
    assert "SECRET" not in str(refusal.value)


def test_a_context_lasts_until_its_authority_is_rotated(tmp_path):
    path = Authority(tmp_path).path
    first = tls_context(path)
    assert tls_context(path) is first
    path.write_text(Authority(tmp_path, "next").path.read_text(), "utf-8-sig", newline="\r\n")
    assert [authority["subject"] for authority in tls_context(path).get_ca_certs()] == [((("commonName", "next"),),)]


@pytest.mark.parametrize("content", ["", "no certificate"])
def test_a_bad_authority_never_falls_back_to_the_system_s(tmp_path, content):
    (tmp_path / "ca.crt").write_text(content)
    with pytest.raises(BadInput, match=r"ca\.crt: not PEM certificates"):
        tls_context(tmp_path / "ca.crt")
