"""TLS, tokens, Unix sockets and request ids."""

import re
import secrets
import subprocess

import grpc
import pytest

import ternd
from tests.harness.server import running_server
from tests.harness.synthetic import FORMAT, normal
from tests.python.checks import fails_with

SERVING = b"\x08\x01"
REFLECTION = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"
LIST_SERVICES = b"\x3a\x00"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Self-signed certificates with their keys, and tokens, of which the server takes two."""
    folder = tmp_path_factory.mktemp("secrets")
    for name in ("server", "client", "stranger"):
        command = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj"
            f" /CN={name} -addext subjectAltName=IP:127.0.0.1 -out {name}.pem -keyout {name}.key"
        )
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    old, new = secrets.token_hex(16), secrets.token_hex(16)
    tokens = {"old": old, "new": new, "prefix": new[:-1], "longer": new + "0", "short": "secret"}
    for name, content in (tokens | {"tokens": f"{old}\r\n\n{new}", "blank": " "}).items():
        (folder / name).write_text(content + "\n")
    return folder


def tls_flags(files):
    return [f"--tls_cert={files}/server.pem", f"--tls_key={files}/server.key"]


def identity(files, name):
    return {"tls_cert": files / f"{name}.pem", "tls_key": files / f"{name}.key"}


def info(address, **options):
    with ternd.Client(address, **options) as client:
        return client.info()


def assert_only_health_is_open(channel):
    assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == SERVING
    assert next(channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")) == SERVING
    for method in (REFLECTION, "/ternd.v1.TerndService/UploadWeight", "/no.Such/Method"):
        with pytest.raises(grpc.RpcError) as failure:
            next(channel.stream_stream(method)(iter([LIST_SERVICES])))
        assert failure.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_tls_needs_a_client_that_trusts_the_server(files):
    with running_server("cpu", flags=tls_flags(files)) as address:
        assert info(address, tls_ca=files / "server.pem").version
        for options in ({}, {"tls": True}, {"tls_ca": files / "stranger.pem"}):
            with fails_with("UNAVAILABLE"):
                info(address, **options)


def test_mutual_tls_guards_everything_but_health(files):
    flags = [*tls_flags(files), f"--tls_client_ca={files}/client.pem"]
    trust = files / "server.pem"
    with running_server("cpu", flags=flags) as address:
        assert info(address, tls_ca=trust, **identity(files, "client")).version
        with fails_with("UNAUTHENTICATED", "client certificate"):
            info(address, tls_ca=trust)
        with fails_with("UNAVAILABLE"):
            info(address, tls_ca=trust, **identity(files, "stranger"))
        credentials = grpc.ssl_channel_credentials(trust.read_bytes())
        with grpc.secure_channel(address, credentials) as channel:
            assert_only_health_is_open(channel)


def test_tokens_guard_everything_but_health(files):
    with running_server("cpu", flags=[f"--token_file={files}/tokens"]) as address:
        for name in ("old", "new"):
            assert info(address, token_file=files / name).version
        for name in ("prefix", "longer"):
            with fails_with("UNAUTHENTICATED", "not one of the server's"):
                info(address, token_file=files / name)
        with grpc.insecure_channel(address) as channel:
            bearer = [("authorization", "bearer " + (files / "new").read_text().strip())]
            services = channel.stream_stream(REFLECTION)(iter([LIST_SERVICES]), metadata=bearer)
            assert b"TerndService" in next(services)
            assert_only_health_is_open(channel)  # That call did not open its connection to others.


def test_a_server_with_both_needs_both_on_every_kind_of_call(files, matrix):
    flags = [f"--tls_client_ca={files}/client.pem", f"--token_file={files}/tokens"]
    trust, token = {"tls_ca": files / "server.pem"}, {"token_file": files / "new"}
    with running_server("cpu", flags=flags + tls_flags(files)) as address:
        for half in (token, identity(files, "client")):
            with fails_with("UNAUTHENTICATED"):
                info(address, **trust, **half)
        with ternd.Client(address, **trust, **token, **identity(files, "client")) as client:
            weight = client.upload_weight(matrix.data, format=FORMAT, shape=matrix.shape)
            assert client.linear(normal(2, 256), weight).shape == (2, 384)
            with fails_with("NOT_FOUND"):
                client.denoise("m-0", normal(1, 128), height=16, width=16)


def test_a_unix_socket_serves_and_is_not_taken_over(files, tmp_path_factory):
    listen = f"unix:{tmp_path_factory.mktemp('run')}/s:0"
    with running_server("cpu", listen, [f"--token_file={files}/tokens"]) as address:
        assert address == listen
        with pytest.raises(RuntimeError, match="not in use"), running_server("cpu", listen):
            pass
        assert info(address, token_file=files / "new").version
    with running_server("cpu", listen):
        assert info(listen).version


def test_an_address_not_known_as_loopback_needs_authentication_or_the_flag(files):
    listen = "[::ffff:127.0.0.1]:0"  # It counts as open, yet exposes nothing.
    tls, token = tls_flags(files), [f"--token_file={files}/tokens"]
    for flags, remedy in (([], "--allow_unauth"), (tls, "--allow_unauth"), (token, "needs --tls")):
        with pytest.raises(RuntimeError, match=remedy), running_server("cpu", listen, flags):
            pass
    for flags in (["--allow_unauthenticated"], tls + token):
        with running_server("cpu", listen, flags) as address:
            assert address.startswith(listen[:-1])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tls_cert": "server.pem"}, "given together"),
        ({"tls_client_ca": "client.pem"}, "needs --tls_cert"),
        ({"tls_cert": "server.pem", "tls_key": "client.key"}, "must be the key of"),
        ({"tls_cert": "server.pem", "tls_key": "server.key", "tls_client_ca": "new"}, "PEM"),
        ({"token_file": "missing"}, "readable file"),
        ({"token_file": "."}, "readable file"),
        ({"token_file": "blank"}, "a token on each line"),
        ({"token_file": "short"}, "at least 16"),
    ],
)
def test_unsound_settings_stop_the_start(files, flags, message):
    given = [f"--{flag}={files / name}" for flag, name in flags.items()]
    with pytest.raises(RuntimeError, match=message), running_server("cpu", flags=given):
        pass


@pytest.mark.parametrize(
    ("option", "name", "message"),
    [
        ("tls_ca", "missing", "readable file"),
        ("tls_key", "client.key", "given together"),
        ("token_file", "tokens", "one token"),
    ],
)
def test_unsound_options_are_refused_by_the_client(files, option, name, message):
    with fails_with("INVALID_ARGUMENT", message):
        ternd.Client(**{option: files / name})


@pytest.mark.parametrize(
    ("given", "expected"),
    [("job-7.a_b", "job-7.a_b"), ("a: b", "[0-9a-f]{16}"), ("a" * 65, "[0-9a-f]{16}")],
)
def test_a_plain_request_id_is_kept(address, given, expected):
    with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as failure:
        channel.unary_unary("/ternd.v1.TerndService/Linear")(b"", None, [("x-request-id", given)])
    assert re.search(rf" \(request {expected}\)$", failure.value.details())
