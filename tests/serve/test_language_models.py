"""OpenAI's own client, unchanged, against a language model's twin."""

import re

import numpy as np
import openai
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

from npu_assets.models.reference import compute_float_logits
from npu_assets.runtimes.genai.tokenizer import GenaiTokenizer
from npu_assets.serve.stop_scanner import StopScanner
from npu_assets.text.tokenizer import Tokenizer
from npu_runner.sessions.genai import StockTokenizer
from support.scripted_toy import CALL, CONTEXT, SENTENCE, TIDE

ASKED = [{"role": "user", "content": "When?"}]
SAID = "".join(SENTENCE)


def ask(client, messages=ASKED, **options):
    return client.chat.completions.create(model="twin", messages=messages, **options)


def ask_both_ways(client, **options):
    """Return the whole reply, after checking that the stream adds up to it."""
    whole = ask(client, **options)
    with client.chat.completions.stream(model="twin", messages=ASKED, **options) as stream:
        for _ in stream:
            pass
        [streamed] = stream.current_completion_snapshot.choices

    def summarize(choice):
        calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or []]
        return choice.message.content or "", calls, choice.finish_reason

    assert summarize(streamed) == summarize(whole.choices[0])
    return whole


def test_models_are_listed_by_their_folders(client):
    assert [model.id for model in client.models.list()] == ["twin"]
    assert client.models.retrieve("twin").object == "model"
    with pytest.raises(openai.NotFoundError, match=r"no model 'gpt'\. Name twin"):
        client.chat.completions.create(model="gpt", messages=ASKED)


def test_a_chat_gets_its_reply_and_usage(client, scripted):
    reply = ask_both_ways(client)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (SAID, "stop")
    prompt = len(Tokenizer(scripted / "twin").chat(ASKED))
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (prompt, prompt + 3)
    *chunks, last = ask(client, stream=True, stream_options={"include_usage": True})
    assert [chunk.choices[0].delta.content for chunk in chunks[1:-1]] == SENTENCE
    assert (last.choices, last.usage.completion_tokens) == ([], 3)


def test_a_reply_ends_at_a_stop_across_tokens_or_at_its_limit(client):
    [stopped] = ask_both_ways(client, stop=["never", "de is h"]).choices
    assert (stopped.message.content, stopped.finish_reason) == ("The ti", "stop")
    assert ask_both_ways(client, stop="noon.!").choices[0].message.content == SAID
    [cut] = ask(client, max_completion_tokens=2).choices
    assert (cut.message.content, cut.finish_reason) == ("The tide is high", "length")


def test_a_chat_that_only_grows_reuses_the_cache(client):
    first = ask(client)
    grown = [*ASKED, first.choices[0].message, {"role": "user", "content": "Sure?"}]
    second, again = ask(client, grown, logprobs=True), ask(client, grown, logprobs=True)
    cached = [reply.usage.prompt_tokens_details.cached_tokens for reply in (second, again)]
    assert cached == [first.usage.total_tokens, 0]
    scores = [[t.logprob for t in reply.choices[0].logprobs.content] for reply in (second, again)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)


def test_a_tool_is_called_and_its_result_taken(client):
    [called] = ask_both_ways(client, tools=[TIDE]).choices
    [call] = called.message.tool_calls
    assert (called.message.content, called.finish_reason) == (None, "tool_calls")
    assert (call.function.name, call.function.arguments) == ("tide", '{"harbour": "Brest"}')
    result = {"role": "tool", "tool_call_id": call.id, "content": "4.2"}
    [answered] = ask(client, [*ASKED, called.message, result], tools=[TIDE]).choices
    assert answered.message.content == SAID
    assert ask(client, tools=[TIDE], tool_choice="none").choices[0].message.content == SAID


def test_calls_that_reach_the_limit_say_so(client):
    [cut] = ask_both_ways(client, tools=[TIDE], max_tokens=len(CALL) - 1).choices
    assert (len(cut.message.tool_calls), cut.finish_reason) == (1, "length")


@pytest.mark.parametrize("arguments", ["", "{", '{"harbour": "\\ud800"}'])
def test_an_earlier_call_may_have_broken_arguments(client, arguments):
    call = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": arguments}}
    messages = [*ASKED, {"role": "assistant", "tool_calls": [call]}, *ASKED]
    assert ask(client, messages).choices[0].message.content == SAID


def test_a_reply_keeps_a_calls_special_markers_and_no_other_special_token(scripted):
    ours, stock = GenaiTokenizer(scripted / "twin"), StockTokenizer(scripted / "twin")
    reply = "".join([SENTENCE[0], *CALL, SENTENCE[1]])
    tokens = ours.encode(f"<|start|>{reply}<|eos|>")
    assert ours.decode(tokens) == "".join(map(stock.create_stream().decode, tokens)) == reply


def test_an_echo_keeps_the_prompts_special_tokens(client):
    text = "<|start|>user\nWhen?<|eos|>"
    for logprobs in (None, 0):
        options = {"echo": True, "logprobs": logprobs, "max_tokens": 0}
        assert (
            client.completions.create(model="twin", prompt=text, **options).choices[0].text == text
        )
    [choice] = client.completions.create(
        model="twin", prompt=f"{text}<|reserved_0|>", logprobs=0
    ).choices
    assert choice.logprobs.text_offset[0] == len(f"{text}<|reserved_0|>")


class Harbour(pydantic.BaseModel):
    is_open: bool


class Visit(pydantic.BaseModel):
    harbour: Harbour


def test_a_chosen_tool_is_the_one_called_whatever_the_model_would_say(client):
    other = {
        "type": "function",
        "function": {"name": "go", "parameters": Visit.model_json_schema()},
    }
    other["function"]["parameters"]["$defs"]["Harbour"]["additionalProperties"] = False
    choice = {"type": "function", "function": {"name": "go"}}
    [called] = ask_both_ways(client, tools=[TIDE, other], tool_choice=choice).choices
    [call] = called.message.tool_calls
    assert call.function.name == "go" and Visit.model_validate_json(call.function.arguments)
    with pytest.raises(openai.BadRequestError, match="tool that `tools` lacks"):
        ask(client, tools=[TIDE], tool_choice=choice)


def test_a_reply_fits_its_format_and_the_next_is_free_again(client):
    reply = client.chat.completions.parse(model="twin", messages=ASKED, response_format=Visit)
    assert isinstance(reply.choices[0].message.parsed.harbour.is_open, bool)
    grown = [*ASKED, {"role": "assistant", "content": reply.choices[0].message.content}, *ASKED]
    assert ask(client, grown).choices[0].message.content == SAID
    cut = ask(client, response_format={"type": "json_object"}, max_tokens=2)
    assert cut.choices[0].message.content.startswith("{")


def test_a_seed_repeats_a_sample_and_top_k_narrows_it(client):
    def sample(seed, **more):
        options = {"temperature": 1.5, "seed": seed, "max_tokens": 8, "extra_body": more}
        return client.completions.create(model="twin", prompt="ab", **options).choices[0].text

    assert sample(1) == sample(1) != sample(2)
    assert sample(1, top_k=1) == sample(2, top_k=1) == sample(1, temperature=0)
    assert sample(1, top_k=-1) == sample(1, top_k=10**12) != sample(2, top_k=-1)


def test_completions_score_a_prompt_as_the_float_model_does(client, scripted):
    text = "a long prompt that takes more than a window of tokens"
    tokens = Tokenizer(scripted / "twin").encode(text)
    [logits] = compute_float_logits(scripted / "toy", [tokens], [range(len(tokens))], CONTEXT)
    wanted = log_softmax(logits, axis=1)
    options = {"echo": True, "logprobs": 2, "max_tokens": 1, "temperature": 0}
    reply = client.completions.create(model="twin", prompt=[tokens, tokens[:3]], **options)
    scores = reply.choices[0].logprobs
    assert reply.choices[0].text.startswith(text) and "".join(scores.tokens[:-1]) == text
    assert scores.token_logprobs[0] is None and reply.usage.prompt_tokens == len(tokens) + 3
    own = wanted[np.arange(len(tokens) - 1), tokens[1:]]
    assert scores.token_logprobs[1:-1] == pytest.approx(own, abs=0.25)
    assert [max(best.values()) for best in scores.top_logprobs[1:]] == pytest.approx(
        wanted.max(axis=1), abs=0.25
    )
    assert [
        text[start:].startswith(t)
        for start, t in zip(scores.text_offset, scores.tokens[:-1], strict=False)
    ] == [True] * len(tokens)
    chunks = client.completions.create(model="twin", prompt=text, stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == reply.choices[0].text


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"messages": [{"role": "user", "content": "x y" * CONTEXT}]}, "maximum context length"),
        ({"messages": [{"role": "user", "content": "x" * 10**7}], "stream": True}, "characters"),
        ({"messages": []}, "messages: List should have at least 1"),
        ({"messages": [{"role": "pirate", "content": ""}]}, "messages.0.role"),
        ({"n": 2}, "`n` is not supported"),
        ({"extra_body": {"repetition_penalty": 1.2}}, "`repetition_penalty` is not supported"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 3}}}},
            "held",
        ),
    ],
)
def test_a_bad_request_gets_openais_error_and_the_next_works(client, options, words):
    with pytest.raises(openai.BadRequestError, match=re.escape(words)) as refusal:
        ask(client, **options)
    assert refusal.value.type == "invalid_request_error"
    assert ask(client).choices[0].message.content == SAID


def test_an_unknown_token_id_never_reaches_the_runtime(client):
    for ids in ([5, 10**6], [-1]):
        with pytest.raises(openai.BadRequestError, match="token ids go from 0 to 679"):
            client.completions.create(model="twin", prompt=ids)


@given(st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=1, max_size=3)))
def test_the_scanner_passes_on_the_text_before_a_stop_and_never_a_stop(pieces, stops):
    scanner, shown = StopScanner(stops), ""
    for piece in pieces:
        shown += scanner.feed(piece)
        if scanner.has_stopped:
            assert scanner.held.startswith(tuple(stops))
            break
    assert "".join(pieces).startswith(shown + scanner.held)
    assert scanner.has_stopped == any(stop in "".join(pieces) for stop in stops)
    assert not any(stop in shown for stop in stops)
