import base64
import gzip
import hashlib
import random
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import pytest

from hatch_weights import WeightsError
from hatch_weights._config import urls
from hatch_weights._sources.downloads import fetch
from tests.support.server import Server

BODY = random.Random(0).randbytes(50_000)
DIGEST = hashlib.sha256(BODY).hexdigest()


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that each retry would have waited."""
    seconds, sleep = [], time.sleep
    monkeypatch.setattr(time, "sleep", lambda pause: (seconds.append(pause), sleep(0.001)))
    return seconds


@pytest.fixture
def url(server, pauses):
    server.files["/a file"] = BODY
    return f"{server.url}/a file"


def ranges(server):
    return [headers.get("Range") for _, headers in server.requests]


def test_a_warm_cache_needs_no_network_and_a_damaged_one_heals(url, server):
    path, digest = fetch(url, DIGEST)
    assert (path.name, digest, path.read_bytes()) == (DIGEST, DIGEST, BODY)
    assert fetch(f"{server.url}/elsewhere", DIGEST)[0] == path
    assert len(server.requests) == 1
    path.write_bytes(b"rot")
    assert fetch(url, DIGEST)[0].read_bytes() == BODY


def test_builds_that_start_together_download_once(url, server):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: fetch(url, DIGEST), range(4)))) == 1
    assert len(server.requests) == 1


def test_cut_offs_stalls_and_errors_are_resumed(url, server, monkeypatch):
    monkeypatch.setenv("HATCH_WEIGHTS_TIMEOUT", "1")
    server.faults["/a file"] = [520, ("cut", 1000), 429, ("stall", 500), *[("cut", 100)] * 8]
    assert fetch(url, DIGEST)[1] == DIGEST
    assert ranges(server)[:5] == [None, None, "bytes=1000-", "bytes=1000-", "bytes=1500-"]


def test_a_server_that_cannot_resume_starts_again(url, server):
    server.faults["/a file"] = [("cut", 1000), ("whole",)]
    assert fetch(url, DIGEST)[1] == DIGEST


@pytest.mark.parametrize("headers", [{}, {"Content-Range": "bytes 2000-49999/50000"}])
def test_a_resume_that_goes_wrong_starts_again(headers, url, server):
    server.faults["/a file"] = [("cut", 1000), ("reply", 206 if headers else 416, headers)]
    assert fetch(url, DIGEST)[1] == DIGEST
    assert ranges(server) == [None, "bytes=1000-", None]


@pytest.mark.parametrize("has_changed", [False, True])
def test_the_next_build_resumes_what_one_gave_up_on(has_changed, url, server):
    server.files["/a file"] = bytes(len(BODY)) if has_changed else BODY
    server.faults["/a file"] = [("cut", 1000), *[500] * 4]
    with pytest.raises(WeightsError, match=r"HTTP 500, 5 times in a row"):
        fetch(url, DIGEST)
    server.files["/a file"] = BODY
    assert fetch(url, DIGEST)[1] == DIGEST
    assert ranges(server)[5:] == ["bytes=1000-"] + [None] * has_changed


@pytest.mark.parametrize(("status", "fix"), [(404, "address"), (403, "credentials")])
def test_a_refusal_is_not_retried(status, fix, url, server):
    server.faults["/a file"] = [status]
    with pytest.raises(WeightsError, match=f"HTTP {status}.*{fix}"):
        fetch(url, DIGEST)
    assert len(server.requests) == 1


def test_a_closed_port_is_reported(url):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(WeightsError, match="refused"):
            fetch(f"http://127.0.0.1:{reserved.getsockname()[1]}/x", DIGEST)


def test_credentials_go_only_to_their_own_server(url, server):
    with Server() as other:
        other.files["/blob"] = BODY
        server.faults["/a file"] = [("redirect", "/next")]
        server.faults["/next"] = [("redirect", f"{other.url}/blob")]
        assert fetch(url.replace("//", "//me:p%40ss@"), DIGEST)[1] == DIGEST
    login = f"Basic {base64.b64encode(b'me:p@ss').decode()}"
    assert [h.get("Authorization") for _, h in server.requests + other.requests] == [
        login,
        login,
        None,
    ]


def test_netrc_supplies_credentials(url, server, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password secret\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    fetch(url, DIGEST)
    assert base64.b64decode(server.requests[0][1]["Authorization"][6:]) == b"me:secret"


@pytest.mark.parametrize(
    ("target", "cause"), [("/a file", "too many"), ("file:///nothing", "not https")]
)
def test_bad_redirects_are_refused(target, cause, url, server):
    server.faults["/a file"] = [("redirect", target)] * 20
    with pytest.raises(WeightsError, match=cause):
        fetch(url, DIGEST)


def test_a_proxy_is_used(url, server, monkeypatch):
    with Server() as proxy:
        proxy.files = server.files
        monkeypatch.setenv("http_proxy", proxy.url)
        assert fetch(url, DIGEST)[1] == DIGEST
    assert (len(server.requests), proxy.requests[0][0]) == (0, url.replace(" ", "%20"))


def test_https_checks_the_certificate_also_through_a_proxy(url, server, tmp_path, monkeypatch):
    reason = "Wine 8 cannot load the cryptography package"
    trustme = pytest.importorskip("trustme", reason=reason, exc_type=ImportError)
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    # Some apps turn off verification for all of urllib in this way.
    monkeypatch.setattr(ssl, "_create_default_https_context", ssl._create_unverified_context)
    with Server(context) as secure:
        secure.files["/x"] = BODY
        monkeypatch.setenv("HTTPS_PROXY", server.url)
        with pytest.raises(WeightsError, match="SSL_CERT_FILE"):
            fetch(f"{secure.url}/x", DIGEST)
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        secure.faults["/x"] = [("redirect", url)]
        with pytest.raises(WeightsError, match="not https"):
            fetch(f"{secure.url}/x", DIGEST)
        assert fetch(f"{secure.url}/x", DIGEST)[1] == DIGEST
    assert [path for path, _ in server.requests] == [secure.url.removeprefix("https://")] * 3


@pytest.mark.parametrize(
    ("given", "public"),
    [
        ("https://me:p@ss@h/m.onnx?sig=1&download=true#x", "https://h/m.onnx?download=true"),
        ("https://token@h:8443/m.onnx?t=1", "https://h:8443/m.onnx"),
        ("https://me:with/slash@h/m.onnx", "https://h/m.onnx"),
        ("https://h:8443/@scope/m.onnx", "https://h:8443/@scope/m.onnx"),
    ],
)
def test_public_urls(given, public):
    assert urls.public(given) == public
    assert urls.redact(f"at {given}.") == f"at {public}."


def test_retry_after_may_be_a_date(url, server, pauses):
    server.faults["/a file"] = [
        ("reply", 503, {"Retry-After": formatdate(time.time() + 20, usegmt=True)})
    ]
    fetch(url, DIGEST)
    assert 10 < max(pauses) <= 20


@pytest.mark.parametrize("is_encoded_meant", [False, True])
def test_a_content_encoding_is_undone_unless_the_hash_is_of_it(is_encoded_meant, url, server):
    server.files["/a file"] = packed = gzip.compress(BODY)
    server.headers["/a file"] = {"Content-Encoding": "gzip"}
    server.faults["/a file"] = [("cut", 1000)]
    wanted = packed if is_encoded_meant else BODY
    assert fetch(url, hashlib.sha256(wanted).hexdigest())[0].read_bytes() == wanted


def test_a_broken_content_encoding_is_not_kept(url, server):
    server.files["/a file"] = gzip.compress(BODY)[:-100]
    server.headers["/a file"] = {"Content-Encoding": "gzip"}
    with pytest.raises(WeightsError, match="gzip"):
        fetch(url, DIGEST)
    server.files["/a file"] = gzip.compress(BODY)
    assert fetch(url, DIGEST)[1] == DIGEST


def test_a_netrc_that_others_can_read_is_used(url, server, tmp_path, monkeypatch):
    (tmp_path / ".netrc").write_text("machine 127.0.0.1 login me password secret\n")
    (tmp_path / ".netrc").chmod(0o644)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    fetch(url, DIGEST)
    assert server.requests[0][1]["Authorization"]
