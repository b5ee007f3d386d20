from pathlib import Path

import pytest

import truing
from truing.models.backends.openai.addresses import Address, key_for
from truing.testing.server import Response

KEY = "made-up-key-0123456789"


def keys_sent(server):
    return {headers.get("authorization") for headers, _ in server.received}


def written():
    return "".join(path.read_text() for path in Path().rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("url", "environment", "variable"),
    [
        ("https://api.openai.com:443/v1", {}, "OPENAI_API_KEY"),
        ("http://api.openai.com/v1", {}, None),
        ("https://api.openai.com.example/v1", {}, None),
        ("http://localhost:8000/v1", {}, "OPENAI_API_KEY"),
        ("https://a.example/v1", {}, None),
        ("https://a.example/v1", {"OPENAI_BASE_URL": "https://A.example/"}, "OPENAI_API_KEY"),
        ("https://api.openai.com/v1", {"OPENAI_BASE_URL": "https://a.example/v1"}, None),
        ("http://localhost:8000/v1", {"OPENAI_BASE_URL": "https://a.example/v1"}, None),
        ("https://a.b.example/v1", {"TRUING_KEY_A_B_EXAMPLE": "k"}, "TRUING_KEY_A_B_EXAMPLE"),
        ("https://a-b.example/v1", {"TRUING_KEY_A_B_EXAMPLE": "k"}, None),
        ("http://localhost:8000/v1", {"TRUING_KEY_LOCALHOST_8000": "k"}, "TRUING_KEY_LOCALHOST_8000"),
    ],
)
def test_a_key_is_chosen_only_for_its_own_server(monkeypatch, url, environment, variable):
    """No call is made here."""
    for name, value in {"OPENAI_API_KEY": KEY, **environment}.items():
        monkeypatch.setenv(name, value)
    address = Address.parse(url)
    assert getattr(key_for(address, {address.origin}), "variable", None) == variable


def test_a_subject_and_a_helper_each_get_their_own_key_and_nothing_else(serve, interview, monkeypatch):
    subject, user = serve(str), serve(str, key=KEY)
    monkeypatch.setenv(f"TRUING_KEY_127_0_0_1_{user.port}", f" {KEY}\n")
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "for-another-server")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Key: for-another-server\nAuthorization: for-another-server")
    truing.check("interview", subject.address, user=user.address, extra_body={"own": 1}, quiet=True)
    assert (keys_sent(subject), keys_sent(user)) == ({None}, {f"Bearer {KEY}"})
    assert "for-another-server" not in str(subject.received + user.received)
    assert [{"own" in body for _, body in server.received} for server in (subject, user)] == [{True}, {False}]


def test_a_key_that_the_server_repeats_reaches_no_file_and_no_message(serve, cli, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    failing = lambda _, body: Response.error(400, f"No, {KEY}") if body["messages"][0]["content"] == "b" else None  # noqa: E731
    Path("policy.toml").write_text('allow = ["a", "b"]')
    servers = [
        serve(lambda _: f"Your key is {KEY}", key=KEY, fault=failing),
        serve(key="another"),
        serve(fault=lambda *_: Response.error(500, f"{'x' * 285}{KEY}")),
    ]
    results = [cli("check", "policy", server.address, "--policy", "policy.toml", "--retries", 0) for server in servers]
    assert [code for code, *_ in results] == [3, 2, 2]
    assert "refused the key in OPENAI_API_KEY" in results[1][2]
    assert ("Your key is [key]" in written(), "No, [key]" in written()) == (True, True)
    assert KEY[:7] not in str(results) + written()


def test_a_redirect_is_not_followed(serve, cli, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    other = serve()
    server = serve(fault=lambda *_: Response(307, "", {"location": f"{other.url}/chat/completions"}))
    code, _, err = cli("check", "policy", server.address)
    assert (code, "Redirects are not followed" in err, other.received) == (2, True, [])


@pytest.mark.parametrize(
    "form", ["http://me:{key}@127.0.0.1:{port}/v1#a", "http://127.0.0.1:{port}/v1?key={key}#a", None]
)
def test_a_misplaced_or_broken_key_is_refused_and_not_quoted(serve, cli, monkeypatch, form):
    server = serve()
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n{KEY}")
    code, out, err = cli("check", "policy", form.format(key=KEY, port=server.port) if form else server.address)
    assert (code, server.received, KEY in out + err + written()) == (2, [], False)
    assert ("TRUING_KEY_127_0_0_1" if form else "line break") in err
