import base64
import json
import shutil
import socket
import ssl
import subprocess

import fsspec
import pytest

from mmbatch.jobs.scan.fetch import addresses, http
from mmbatch.jobs.scan.fetch.addresses import is_public
from mmbatch.pipeline.keys import digest_of
from tests.support.media import photo
from tests.support.nights import night
from tests.support.web import serving

ALLOWED = {"allow_private": True}


@pytest.fixture
def server(monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with serving() as running:
        yield running


def ask(jobs, cells, **settings):
    rows = [{"image": cell} for cell in cells]
    return jobs.run(rows, prompt="{image}Why?", max_tokens=1, **settings)


def hash_of_photo(jobs, seed=0):
    return ask(jobs, [photo(seed)]).rows[0]["request_hash"]


def test_each_fault_fails_or_retries_alone(jobs, server):
    expected = {
        "ok": (1, None),
        "busy_once": (2, None),
        "cut_once": (2, None),
        "missing": (1, "status 404"),
        "busy": (2, "status 429"),
        "busy_for_a_day": (1, "fetch.total_seconds"),
        "stalled": (2, "fetch.timeout_seconds"),
        "endless": (1, "fetch.bytes"),
        "dripping": (1, "fetch.total_seconds"),
        "circling": (11, "redirects more than"),
        "to_a_file": (1, "not a valid HTTP"),
    }
    fetch = {**ALLOWED, "retries": 1, "timeout_seconds": 1, "total_seconds": 5, "bytes": "1MB"}
    result = ask(jobs, map(server.url, expected), fetch=fetch)
    good = hash_of_photo(jobs)
    for (behaviour, (tries, cause)), row in zip(expected.items(), result.rows, strict=True):
        assert len(server.times(behaviour)) == tries, behaviour
        if cause:
            assert cause in row["error"]
        else:
            assert row["request_hash"] == good
    first, second = server.times("busy_once")
    assert second - first >= 1


def test_the_body_of_a_redirect_or_a_refusal_is_not_read(server):
    urls = [server.url("moved_with_an_open_body"), server.url("busy_with_an_open_body")]
    moved, busy = night(urls, retries=1, total_seconds=5).results
    assert moved == digest_of(photo(0))
    assert "status 429; tries: 2" in busy


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@pytest.mark.parametrize("allow_private", [False, True])
def test_https_checks_the_certificate_and_its_name(jobs, tmp_path, monkeypatch, allow_private):
    pem = tmp_path / "own.pem"
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=own -addext subjectAltName=DNS:localhost"
    subprocess.run(["openssl", *request.split(), "-keyout", pem, "-out", pem], check=True)
    tls.load_cert_chain(pem)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(http, "public_addresses", lambda host: ["127.0.0.1"])
    settings = {"fetch": {"allow_private": allow_private}, "allow_failed": 1}
    with serving(tls) as server:
        urls = [f"https://{to}:{server.server_port}/ok/0.png" for to in ("localhost", "127.0.0.1")]
        untrusted = ask(jobs, urls[:1], **settings).rows[0]
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        trusted, misnamed = ask(jobs, urls, **settings).rows
    assert "no secure connection to localhost: self" in untrusted["error"]
    assert trusted["request_hash"] == hash_of_photo(jobs)
    assert "mismatch" in misnamed["error"]


def test_urls_are_fetched_together_and_once(jobs, server):
    urls = [server.url("together", seed) for seed in range(4)] * 100 + [server.url("moved")]
    result = ask(jobs, urls, fetch=ALLOWED)
    assert (result.report["rows_failed"], result.report["media_unique"]) == (0, 4)
    assert len(server.times("together")) == 4


def test_a_new_row_on_a_url_that_only_answered_rows_had_so_far(jobs, server, tmp_path):
    rows = [{"image": server.url("ok"), "question": "a"}] * 300
    jobs.run(rows, fetch=ALLOWED, output=tmp_path / "out")
    rows.append({**rows[0], "question": "b"})
    again = jobs.run(rows, fetch=ALLOWED, output=tmp_path / "out", store=tmp_path / "empty").report
    assert (again["rows_reused"], again["rows_answered"], again["media_encoded"]) == (300, 1, 1)


def test_without_the_setting_a_private_address_is_never_contacted(jobs, server):
    hosts = ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]", "a@127.0.0.1"]
    urls = [server.url("ok", host=host) for host in hosts]
    plain = server.url("ok")
    urls += [plain.replace("http", name) for name in ("https", "HTTP", "ftp", "webhdfs")]
    urls += [f"simplecache::{plain}", f"zip://a.png::{plain}"]
    for error in ask(jobs, urls).column("error"):
        assert "fetch.allow_private" in error
    assert server.connections == 0


def test_a_redirect_is_checked_and_the_checked_address_is_used(jobs, server, monkeypatch):
    resolve = socket.getaddrinfo
    verdicts = iter([True, False])
    looked_up = []

    def to_loopback(host, *arguments, **options):
        looked_up.append(host)
        return resolve("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", to_loopback)
    monkeypatch.setattr(addresses, "is_public", lambda address: next(verdicts))
    result = ask(jobs, [server.url("to_another_host", host="public.test")])
    assert "fetch.allow_private" in result.rows[0]["error"]
    assert [name for name, *_ in server.requests] == ["to_another_host"]
    assert looked_up.count("public.test") == 1


def test_a_proxy_is_used_but_opens_no_private_address(jobs, server, monkeypatch):
    monkeypatch.setenv("http_proxy", f"127.0.0.1:{server.server_port}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert "fetch.allow_private" in ask(jobs, [server.url("ok")]).rows[0]["error"]
    assert ask(jobs, ["http://photos.test/ok/0.png"], fetch=ALLOWED).rows[0]["error"] is None
    assert [headers["Host"] for *_, headers in server.requests] == ["photos.test"]


def test_a_redirect_behind_a_proxy_is_checked(server, monkeypatch):
    monkeypatch.setenv("http_proxy", f"127.0.0.1:{server.server_port}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    verdicts = iter([True, False])
    monkeypatch.setattr(addresses, "is_public", lambda address: next(verdicts))
    (error,) = night([server.url("to_another_host")], allow_private=False).results
    assert "fetch.allow_private" in error
    assert [name for name, *_ in server.requests] == ["to_another_host"]


@pytest.mark.parametrize(
    "address",
    [
        *("127.8.9.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.169.254"),
        *("100.64.0.1", "224.0.0.1", "255.255.255.255", "::1", "::", "fe80::1%1", "fd00::1"),
        *("fec0::1", "ff0e::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "::10.0.0.1"),
    ],
)
def test_special_addresses(address):
    assert not is_public(address)


@pytest.mark.parametrize("address", ["8.8.8.8", "172.32.0.1", "2606:4700::1", "64:ff9b::808:808"])
def test_public_addresses(address):
    assert is_public(address)


def test_no_error_holds_a_secret_or_content(jobs, server, tmp_path):
    (tmp_path / "private.png").write_bytes(b"P6\nHUNTER 1\n255\n")
    cells = [
        server.url("missing", host="me:HUNTER@127.0.0.1") + "?token=HUNTER#HUNTER",
        server.url("ok", host="me:HUNTER@127.0.0.1"),
        "memory://HUNTER/a.png?HUNTER",
        "http://[HUNTER/a.png",
        "data:image/png;base64,HUNTER!",
        "HUNTER" * 100,
        str(tmp_path / "private.png"),
    ]
    result = ask(jobs, cells, fetch=ALLOWED)
    assert result.report["rows_failed"] == len(cells) - 1
    assert "HUNTER" not in json.dumps([result.column("error"), result.report]).upper()
    assert "own words" not in result.rows[0]["error"]
    assert server.requests[0][2]["Authorization"] == "Basic bWU6SFVOVEVS"


def test_every_kind_of_cell_is_the_same_item(jobs, tmp_path):
    file = tmp_path / "sub" / "a b%.png"
    file.parent.mkdir()
    file.write_bytes(photo(0))
    fsspec.filesystem("memory").pipe("/cells/a.png", photo(0))
    encoded = base64.b64encode(photo(0)).decode()
    cells = [
        *(str(file), "sub/a b%.png", " sub\\a b%.png ", file.as_uri(), f"file://{file}"),
        f"data:image/png;base64,{encoded}",
        "data:;base64," + base64.urlsafe_b64encode(photo(0)).decode().rstrip("="),
        "memory://cells/a.png",
        json.dumps([None, "sub/a b%.png"]),
    ]
    result = ask(jobs, cells, media_root=tmp_path)
    assert set(result.column("request_hash")) == {hash_of_photo(jobs)}
    assert "image" not in result.rows[0]
    remote = ask(jobs, ["a.png"], media_root="memory://cells/", confine_media=True)
    assert remote.rows[0]["request_hash"] == hash_of_photo(jobs)


def test_urls_are_detected_and_a_sentence_with_one_stays_text(jobs, server):
    bare = server.url("ok").removesuffix(".png")
    question = f"Is it {server.url('missing')}?"
    rows = [{"a": server.url("ok") + "?size=2", "image_url": bare, "q": question}]
    report = jobs.run(rows, prompt="{a}{image_url}{q}", fetch=ALLOWED).report
    assert report["columns"] == {"a": "image", "image_url": "image", "q": "text"}


def test_confined_cells_stay_under_the_root(jobs, server, tmp_path):
    root = tmp_path / "root"
    outside = tmp_path / "root-2" / "b.png"
    for file in (root / "a.png", outside):
        file.parent.mkdir()
        file.write_bytes(photo(0))
    (root / "link.png").symlink_to(outside)
    (root / "folder").symlink_to(outside.parent)
    (root / "inner.png").symlink_to(root / "a.png")
    inside = ["a.png", "inner.png", str(root / "a.png"), (root / "a.png").as_uri()]
    leaving = ["../root-2/b.png", "link.png", "folder/b.png", str(outside), outside.as_uri()]
    leaving += [f"local://{outside}", "..\\root-2\\b.png", server.url("ok")]
    settings = {"media_root": root, "fetch": ALLOWED}
    errors = ask(jobs, inside + leaving, confine_media=True, **settings).column("error")
    assert errors[: len(inside)] == [None] * len(inside)
    assert all("confine_media" in error for error in errors[len(inside) :])
    assert server.connections == 0
    assert ask(jobs, leaving, **settings).report["rows_failed"] == 0
