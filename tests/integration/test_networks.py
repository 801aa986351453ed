"""Reaching the coordinator through a real forward proxy, and a real ingress that ends TLS."""

import asyncio
import os
import socket
from contextlib import ExitStack, suppress

import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidMessage
from websockets.frames import Frame, Opcode

import fedstride
from fedstride.common import limits
from fedstride.common.errors import FedstrideError
from fedstride.common.transport.address import Address, parse_endpoint
from fedstride.common.transport.credentials import Credential
from fedstride.coordinator.rpc.websocket import WebSocketServer
from fedstride.worker.rpc import route
from fedstride.worker.rpc.diagnosis import diagnose
from fedstride.worker.rpc.proxy import proxy_for
from tests.support.federation import free_port
from tests.support.middleboxes import HOST, NGINX, PASSWORD, TINYPROXY, USER, nginx, tinyproxy
from tests.support.proxy import Proxy
from tests.support.scripts import Point, climber, start, weights_job

needs_servers = pytest.mark.skipif(not (NGINX and TINYPROXY), reason="needs nginx and tinyproxy")


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    """Clears this host's settings here, and returns what clears them in a new process."""
    names = [name for name in os.environ if name.lower().endswith("_proxy")]
    for name in names:
        monkeypatch.delenv(name)
    return dict.fromkeys(names, "")


@pytest.fixture
def stack():
    with ExitStack() as entered:
        yield entered


@needs_servers
def test_a_run_through_proxy_and_ingress_survives_cuts(fed, stack, no_proxies, undisturbed):
    tunnel, ingress = free_port(), free_port()
    link = stack.enter_context(Proxy(tunnel))
    link.cut_after = {"up": 3_000_000, "down": 3_000_000}  # within every second transfer
    certificate = stack.enter_context(nginx(fed.folder, ingress, link.port))
    url = stack.enter_context(tinyproxy(fed.folder, port := free_port(), [ingress, fed.port]))
    fed.advertised = f"wss://{HOST}:{ingress}/fedstride"
    coordinator = fed.standard_job().coordinator("--websocket", f"127.0.0.1:{tunnel}")
    coordinator.says("listening")
    fed.admin("invite", "site-0", "--out", "site-0.invite").succeeds()
    site = no_proxies | {"https_proxy": url, "SSL_CERT_FILE": str(certificate)}
    tunnelled = fed.worker("site-0", environment=site)
    plain = fed.worker("site-1", "--coordinator", f"{HOST}:{fed.port}", environment=site)
    for process in (tunnelled, plain, coordinator):
        assert PASSWORD not in process.succeeds().stderr
        assert "Traceback" not in process.stderr
    assert fed.outcome() == undisturbed.outcome()
    assert link.cuts
    log = (fed.folder / f"server-{port}.log").read_text()
    assert f"CONNECT {HOST}:{ingress}" in log and f"CONNECT {HOST}:{fed.port}" in log


def script():
    model, optimizer, step = climber(Point(1.0))
    for _ in fedstride.join(model, optimizer, examples=1, steps=1):
        step()


@needs_servers
def test_a_script_outlasts_an_ingress_that_drops_idle_connections(fed, stack):
    tunnel, ingress = free_port(), free_port()
    link = stack.enter_context(Proxy(tunnel))
    certificate = stack.enter_context(nginx(fed.folder, ingress, link.port, idle="400ms"))
    weights_job(fed, Point(1.0), 2, 2)
    coordinator = fed.coordinator("--websocket", f"127.0.0.1:{tunnel}")
    coordinator.says("listening")
    site = {
        "FEDSTRIDE_COORDINATOR": f"wss://localhost:{ingress}/fedstride",
        "SSL_CERT_FILE": str(certificate),
    }
    first = start(fed, "a", script, environment=site)
    fed.until(lambda: link.connections > 3)  # enrolment, two streams, and one after a drop
    second = start(
        fed, "b", script, environment={"FEDSTRIDE_COORDINATOR": f"ws://localhost:{tunnel}"}
    )
    for process in (first, second, coordinator):
        process.succeeds()
    assert [line["workers"] for line in fed.lines()] == [["a", "b"]] * 2


@needs_servers
def test_each_obstacle_is_named(fed, stack, monkeypatch):
    ingress, closed, port = free_port(), free_port(), free_port()
    certificate = stack.enter_context(nginx(fed.folder, ingress, closed))
    url = stack.enter_context(tinyproxy(fed.folder, port, [ingress, closed]))
    credential = Credential.from_invitation(fed.invite("a"))
    stack.callback(route._outer_tls.cache_clear)

    def cause(address, proxy=url):
        monkeypatch.setenv("https_proxy", proxy)
        route._outer_tls.cache_clear()
        text = diagnose(credential.model_copy(update={"address": address})).text
        assert PASSWORD not in text
        return text

    there = f"{HOST}:{ingress}"
    assert "wants a login (407)" in cause(there, f"127.0.0.1:{port}")
    assert "refused the user name and password" in cause(there, url.replace(USER, "other"))
    assert "cannot be reached (Connection refused)" in cause(there, f"127.0.0.1:{closed}")
    assert f"forbids connections to {HOST}:{fed.port} (403)" in cause(f"{HOST}:{fed.port}")
    assert f"could not reach {HOST}:{closed} (50" in cause(f"{HOST}:{closed}")
    assert f"exempt {there} from TLS inspection" in cause(there)
    assert "wants a login (407)" in cause(f"wss://{there}/fedstride", f"127.0.0.1:{port}")
    assert "set SSL_CERT_FILE" in cause(f"wss://{there}/fedstride")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert "cannot reach the coordinator (502)" in cause(f"wss://{there}/fedstride")
    assert "answered 404" in cause(f"wss://{there}/other")
    assert "answered 400" in cause(f"ws://{there}/fedstride")
    assert "WebSocket" in cause(f"wss://{there}/moved")


@pytest.mark.parametrize("name", ["https_proxy", "HTTPS_PROXY", "http_proxy", "ALL_PROXY"])
def test_the_usual_variables(monkeypatch, name):
    monkeypatch.setenv(name, "http://dom%5Cme:p%40ss@proxy.test:3128/")
    monkeypatch.setenv("NO_PROXY", "a.test, .b.test,*.c.test,d.test:7600,10.0.0.0/8")
    proxy = proxy_for(Address("hub.test", 7600))
    assert (proxy.address, proxy.login) == (("proxy.test", 3128), b"dom\\me:p@ss")
    assert "p@ss" not in repr(proxy)
    for host in ["a.test", "x.b.test", "x.c.test", "d.test", "10.1.2.3", "localhost", "::1"]:
        assert proxy_for(Address(host, 7600)) is None, host
    for host in ["aa.test", "11.1.2.3"]:
        assert proxy_for(Address(host, 7600)) == proxy


@pytest.mark.parametrize(
    "url",
    ["socks5://me:secret@p:1", "http://me:secret/x@p:1", "http://me:12#secret@p", "me:secret"],
)
def test_a_bad_proxy_url_is_not_quoted(monkeypatch, url):
    monkeypatch.setenv("https_proxy", url)
    with pytest.raises(FedstrideError, match="https_proxy must be like") as raised:
        proxy_for(Address("hub.test", 7600))
    assert "secret" not in str(raised.value) and raised.value.__context__ is None


def test_websocket_addresses():
    assert parse_endpoint("WSS://hub.test") == (("hub.test", 443), "/", True)
    for text in ["wss://hub.test/a/b", "ws://[::1]:443/", "wss://hub.test:4443/"]:
        assert str(parse_endpoint(text)) == text
    for text in ["https://hub.test", "wss://me:secret@hub.test", "ws://hub.test:65536", "ws://"]:
        with pytest.raises(FedstrideError, match="must be like wss://"):
            parse_endpoint(text)


def with_tunnel(scenario):
    """Runs `scenario(url)` against a tunnel whose target accepts connections and reads nothing."""

    async def main(target):
        server = WebSocketServer(Address("127.0.0.1", 0), Address(*target.getsockname()))
        await server.start()
        try:
            await asyncio.wait_for(scenario(f"ws://{server.address}", target), 20)
        finally:
            await server.stop(0)

    with socket.create_server(("127.0.0.1", 0)) as target:
        target.setblocking(False)
        asyncio.run(main(target))


def test_the_tunnel_has_one_target_and_a_limit_on_connections(monkeypatch):
    monkeypatch.setattr(limits, "CONNECTIONS", 2)

    async def scenario(url, target):
        loop, address = asyncio.get_running_loop(), parse_endpoint(url).server
        with socket.create_connection(address):  # which counts, though it says nothing
            async with connect(f"{url}/127.0.0.1:1?port=1") as client:
                await client.send(b"hello")
                with (await loop.sock_accept(target))[0] as inner:
                    assert await loop.sock_recv(inner, 5) == b"hello"
                    with pytest.raises((InvalidMessage, ConnectionError, ConnectionClosed)):
                        await connect(url)
                await client.wait_closed()
            async with connect(url):
                pass

    with_tunnel(scenario)


def test_the_tunnel_buffers_little():
    async def scenario(url, _):
        client = await connect(url)
        await client.send(bytes(limits.TUNNEL_MESSAGE_BYTES + 1))
        await client.wait_closed()
        assert client.close_code in (1009, 1006)  # too big, unless the reset came first

        client, sent = await connect(url), 0
        with suppress(TimeoutError):
            while sent < 100e6:
                await asyncio.wait_for(client.send(bytes(1 << 18)), 0.3)
                sent += 1 << 18
        client.transport.abort()
        assert sent < 50e6  # nearly all of it in the kernel's buffers

    with_tunnel(scenario)


def test_the_tunnel_drops_a_peer_that_pings_and_never_reads():
    async def scenario(url, _):
        client = await connect(url)
        client.transport.pause_reading()
        pings = Frame(Opcode.PING, bytes(125)).serialize(mask=True) * 1000
        for _ in range(150):  # 20 MB, far more than the kernel's buffers hold
            client.transport.write(pings)
        await client.wait_closed()

    with_tunnel(scenario)


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = Address(*taken.getsockname())
        with pytest.raises(FedstrideError, match=f"Cannot listen on {address}: Address already"):
            WebSocketServer(address, address)
