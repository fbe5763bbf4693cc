"""The console over HTTPS, and behind a reverse proxy."""

import gzip
import http.client
import ssl
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
import trustme
from playwright.sync_api import expect

from tests.management.client import Api, escaped
from tests.management.console.driver import ODD, Console
from tests.support.process import BrokerProcess
from tests.support.waiting import DEADLINE_S

pytestmark = pytest.mark.leveret_only

PREFIX = "/ops/mq"


class Forwarder(BaseHTTPRequestHandler):
    """A proxy like nginx: it strips the prefix, replaces `Host`, and weakens ETags."""

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not self.path.startswith(f"{PREFIX}/"):
            return self.send_error(404)
        if self.server.is_cut_off:
            return self.send_error(502)
        headers = dict(self.headers) | {"Host": self.server.broker, "X-Forwarded-For": "192.0.2.7"}
        upstream = http.client.HTTPConnection(self.server.broker, timeout=DEADLINE_S)
        with closing(upstream):
            upstream.request(self.command, self.path.removeprefix(PREFIX), body or None, headers)
            answer = upstream.getresponse()
            content = answer.read()
        self.send_response_only(answer.status)
        for name, value in answer.headers.items():
            if name not in ("Content-Length", "Transfer-Encoding", "Connection"):
                self.send_header(name, f"W/{value}" if name.lower() == "etag" else value)
        if content:
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        self.wfile.write(content and gzip.compress(content, 1))

    do_GET = do_POST = do_PUT = do_DELETE = forward

    def log_message(self, *_):
        pass


@pytest.fixture
def certificate(tmp_path):
    path = tmp_path / "server.pem"
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(path)
    return path


@pytest.fixture
def proxy(api, certificate):
    """A proxy that terminates TLS, and serves the broker only under a prefix."""
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate)
    with ThreadingHTTPServer(("127.0.0.1", 0), Forwarder) as server:
        server.socket.listen(64)
        server.socket = tls.wrap_socket(server.socket, True, do_handshake_on_connect=False)
        server.handle_error = lambda *_: None  # A browser drops connections at will.
        server.broker, server.is_cut_off = urlsplit(api.url).netloc, False
        server.url = f"https://127.0.0.1:{server.server_port}{PREFIX}/"
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


def use_a_queue(console, api, vhost):
    """Make requests of every method, for a name full of characters that are special in URLs."""
    console.page.problems.allow("status of 404")
    console.visit("queues", vhost=vhost)
    console.click("New queue")
    console.fill({"Name": ODD})
    console.submit("Create queue")
    console.click("Publish…")
    console.fill({"Body": "héllo"})
    console.submit("Publish message")
    console.follow("Messages 1")
    with console.page.expect_download() as download:
        console.click("Download")
    assert download.value.path().read_text() == "héllo"
    assert api.get(f"queues/{escaped(vhost)}/{escaped(ODD)}")["messages"] == 1
    console.click("Delete…")
    console.submit("Delete queue")
    assert api.names(f"queues/{escaped(vhost)}") == []


def test_it_works_over_https(tmp_path, certificate, new_page):
    with BrokerProcess(tmp_path / "data", https_port=0, tls_certificate=certificate) as broker:
        console = Console(new_page(ignore_https_errors=True), broker.listener("https"))
        requested = []
        console.page.on("request", lambda request: requested.append(request.url))
        console.visit()
        console.log_in("guest", "guest")
        expect(console.main.get_by_role("region", name="Node")).to_contain_text("https :")
        use_a_queue(console, Api(broker.http_url), "/")
        assert {urlsplit(url.removeprefix("blob:")).scheme for url in requested} == {"https"}
        console.page.close()


def test_it_works_behind_a_proxy(proxy, api, vhost, new_user, new_page):
    name, password = new_user("administrator", vhost).credentials
    console = Console(new_page(ignore_https_errors=True), proxy.url)
    console.page.problems.allow("status of (401|502)")
    console.visit()
    console.log_in("guest", "guest")  # Only the proxy is on the broker's machine.
    expect(console.main.get_by_role("alert")).to_be_visible()
    console.log_in(name, password)
    console.expect_heading("Overview")
    use_a_queue(console, api, vhost)

    console.visit("vhosts", vhost)
    console.click("Edit…")
    console.fill({"Description": "saved on a weakened ETag"})
    console.submit("Save virtual host")
    assert api.get(f"vhosts/{vhost}")["description"] == "saved on a weakened ETag"

    proxy.is_cut_off = True
    console.expect_text("The broker has not answered since")
    proxy.is_cut_off = False
    expect(console.main.get_by_role("alert")).to_have_count(0)
    console.page.get_by_label("Language").select_option("zh")
    console.expect_text("权限")
    console.page.close()
