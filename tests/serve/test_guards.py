"""Who may use the server, and what many or careless clients do to it."""

import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest

from npu_assets.serve.guard import MAX_BODY_BYTES, Access
from support.scripted_toy import SENTENCE
from support.served import serving

CHAT = {"model": "twin", "messages": [{"role": "user", "content": "When?"}]}
ENDLESS = {"model": "twin", "prompt": ["ab"] * 2048, "max_tokens": 100}


def send(server, body=CHAT, path="/v1/chat/completions", method="POST", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    connection.request(method, path, json.dumps(body) if type(body) is dict else body, headers)
    return connection


def exchange(*arguments, **headers):
    with closing(send(*arguments, **headers)) as connection:
        response = connection.getresponse()
        assert not any(name.lower().startswith("access-control") for name in response.headers)
        return response.status, json.load(response)


def test_a_web_page_cannot_use_the_server(server):
    assert exchange(server, Host=f"localhost:{server.port}")[0] == 200
    assert exchange(server, Host="rebound.example")[1]["error"]["code"] == "invalid_host"
    assert exchange(server, Origin="https://page.example")[1]["error"]["code"] == "invalid_origin"
    assert exchange(server, None, "/v1/chat/completions", "OPTIONS")[0] == 405


def test_a_host_is_loopback_or_named_or_with_a_key_any_address():
    open_, keyed = Access(None, frozenset({"box"}), 1), Access("k", frozenset(), 1)
    hosts = "127.0.0.1:80", "[::1]:80", "BOX:1", "192.0.2.7", "localhost.example", "", "[x"
    assert [open_.admits_host(host) for host in hosts] == [True] * 3 + [False] * 4
    assert [keyed.admits_host(host) for host in hosts] == [True, True, False, True] + [False] * 3


def test_another_address_needs_a_key_and_a_taken_port_is_named(project, scripted, server):
    refused = project.cli("serve", scripted / "twin", "--host=0.0.0.0", succeeds=False)
    assert "needs an API key. Put one in NPU_ASSETS_API_KEY" in refused
    refused = project.cli("serve", scripted / "twin", f"--port={server.port}", succeeds=False)
    assert "Address already in use. Choose another" in refused
    assert "There is no folder" in project.cli("serve", "nowhere", "--port=0", succeeds=False)


def test_no_url_is_fetched_and_no_path_read(server, scripted):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.json"
        for reference in (url, (scripted / "toy/config.json").as_uri()):
            picture = {"type": "image_url", "image_url": {"url": reference}}
            wanted = {"type": "json_schema", "json_schema": {"schema": {"$ref": reference}}}
            for more in (
                {"messages": [{"role": "user", "content": [picture]}]},
                {"response_format": wanted},
            ):
                assert exchange(server, CHAT | more)[0] == 400
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_body_too_large_or_broken_is_refused_and_the_next_works(server, client):
    with pytest.raises(openai.APIStatusError, match="over the limit") as refusal:
        client.completions.create(model="twin", prompt="x" * MAX_BODY_BYTES)
    assert (refusal.value.status_code, refusal.value.code) == (413, "request_too_large")
    unstated = iter([b" " * (1 << 20)] * 26)
    assert exchange(server, unstated)[0] == 413
    for body in (b"{", b"[]", b"\xff", b"[" * 9999, b'{"model": "twin", "prompt": "\\ud800"}'):
        assert exchange(server, body, "/v1/completions")[0] == 400
    assert exchange(server, CHAT, "/v2")[1]["error"]["type"] == "invalid_request_error"
    assert exchange(server)[0] == 200


def test_a_key_is_needed_a_full_queue_refuses_and_hanging_up_frees_the_model(scripted):
    key = {"Authorization": "Bearer open-sesame"}
    with serving(scripted / "twin", "--queue=2", key="open-sesame") as server:
        with pytest.raises(openai.AuthenticationError):
            server.connect("open-sesam").models.list()
        running = send(server, ENDLESS | {"stream": True}, "/v1/completions", **key)
        assert running.getresponse().status == 200
        waiting = send(server, ENDLESS, "/v1/completions", **key)
        exchange(server, None, "/v1/models", "GET", **key)  # by now, that one has been admitted
        assert exchange(server, **key)[1]["error"]["code"] == "queue_full"
        running.close()
        waiting.close()
        patient = server.connect("open-sesame").with_options(max_retries=5, timeout=60)
        assert patient.chat.completions.create(**CHAT).choices[0].finish_reason == "stop"


def test_fifty_clients_of_which_a_third_hang_up_get_their_own_answers(server):
    def use(number):
        if number % 3 == 0:
            send(server, ENDLESS | {"stream": number % 2 == 0}, "/v1/completions").close()
            return None
        status, reply = exchange(server, CHAT | {"max_tokens": number % 3})
        if status == 429:
            return reply["error"]["code"]
        return reply["choices"][0]["message"]["content"] == "".join(SENTENCE[: number % 3])

    with ThreadPoolExecutor(50) as pool:
        outcomes = list(pool.map(use, range(50)))
    assert True in outcomes and set(outcomes) <= {None, True, "queue_full"}
    assert exchange(server)[0] == 200
