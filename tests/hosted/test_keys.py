import json
from dataclasses import replace

import pytest

import spurious as sp
from spurious.models.hosted.providers import PROVIDERS
from testing.samples import make_sources

pytestmark = pytest.mark.slow

KEY = "test-key-4f1c9a77"


@pytest.mark.parametrize(("rules", "provider"), [("gpt-5.6-luna", "OPENAI"), ("claude-sonnet-5", "ANTHROPIC")])
def test_a_providers_credentials_are_not_sent_to_another_host(hosted, monkeypatch, rules, provider):
    for name in ("API_KEY", "AUTH_TOKEN", "ORG_ID", "PROJECT_ID", "ADMIN_KEY"):
        monkeypatch.setenv(f"{provider}_{name}", KEY)
    monkeypatch.setenv(f"{provider}_CUSTOM_HEADERS", f"X-Gateway: {KEY}\nAuthorization: Bearer {KEY}")
    server = hosted(rules)
    server.screen()
    assert KEY not in repr(server.fake.headers_seen)


@pytest.mark.parametrize("rules", ["gpt-5.6-luna", "claude-sonnet-5", "gemini-2.5-flash", "openrouter"])
def test_a_providers_key_comes_from_a_dotenv_file_and_is_never_saved_or_shown(
    hosted, monkeypatch, tmp_path, capsys, rules
):
    server = hosted(rules, key=KEY)
    name = server.fake.rules.provider
    monkeypatch.setitem(PROVIDERS, name, replace(PROVIDERS[name], url=server.fake.url))
    with pytest.raises(sp.InputError, match=PROVIDERS[name].key_variables[0]):
        server.screen(base_url=None)
    (tmp_path / ".env").write_text(f'\ufeff{PROVIDERS[name].key_variables[0]}="{KEY}"\r\n')
    server.screen(base_url=None)
    stderr = capsys.readouterr().err
    assert server.fake.url.split("/")[2] in stderr and KEY not in stderr
    assert not any(KEY.encode() in path.read_bytes() for path in server.out.iterdir())


def test_another_host_receives_the_key_in_api_key_env(hosted, monkeypatch):
    monkeypatch.setenv("GATEWAY_KEY", KEY)
    server = hosted("vllm", key=KEY)
    server.screen(api_key_env="GATEWAY_KEY")
    assert server.fake.headers_seen["authorization"] == {f"Bearer {KEY}"}


def test_a_redirect_is_not_followed(hosted):
    redirect_target = hosted()
    server = hosted(fault=lambda request_index, body: "redirect", redirect_to=redirect_target.fake.url)
    with pytest.raises(sp.InputError, match="307"):
        server.screen()
    assert redirect_target.fake.request_count == 0


def test_an_untrusted_saved_url_is_used_only_if_base_url_repeats_it(hosted):
    server = hosted("vllm")
    server.screen()
    path = server.out / "detector.json"
    path.write_text(json.dumps(json.loads(path.read_text().replace("127.0.0.1", "models.invalid"))))
    with pytest.raises(sp.InputError, match=r"models\.invalid.*--base-url"):
        sp.score(path, make_sources(), dry_run=True)
    assert sp.score(path, make_sources(salt="new"), base_url=server.fake.url).accuracy == 1


@pytest.mark.parametrize("url", ["http://user:secret@127.0.0.1/v1", "http://127.0.0.1/v1?key=secret", "127.0.0.1:80"])
def test_an_address_that_is_malformed_or_holds_a_secret_is_refused(url):
    with pytest.raises(sp.InputError, match="address") as exception_info:
        sp.screen("openai/any", make_sources(), base_url=url, out="run", dry_run=True)
    assert "secret" not in str(exception_info.value)


def test_the_proxy_is_used_for_every_host_except_loopback(hosted, monkeypatch):
    server, proxy = hosted(), hosted()
    monkeypatch.setenv("http_proxy", proxy.fake.url.removesuffix("/v1"))
    server.screen()
    assert not proxy.fake.request_count
    proxy.screen(base_url="http://model.invalid/v1")  # The proxy is a fake, and responds without forwarding.
    assert proxy.fake.request_count == server.fake.request_count
