"""What `serve` adds to a reply's time, and whether a crowd of clients grows its memory."""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import npu_assets  # noqa: F401 (turns telemetry off before ONNX Runtime loads)

# isort: split
import openai
import psutil

from measure import print_table
from npu_assets.runtimes.genai.loading import load_model
from npu_assets.runtimes.genai.tokenizer import GenaiTokenizer
from npu_runner.sessions.genai import GenaiSession

_QUESTION = "Tell me a long story about a lighthouse."
_REPLY_TOKENS, _CROWD_TOKENS = 48, 4
_TURNS, _CROWDS, _CLIENTS = 15, 6, 50


@contextmanager
def _serve(twin: Path) -> Iterator[tuple[openai.OpenAI, psutil.Process]]:
    command = [sys.executable, "-m", "npu_assets", "serve", str(twin), "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            line = process.stderr.readline()
            if not line.startswith("Serving"):
                sys.exit(line)
            [worker] = psutil.Process(process.pid).children()
            yield openai.OpenAI(base_url=line.split()[-1], api_key="unused", max_retries=0), worker
        finally:
            process.terminate()


def _ask_directly(session: GenaiSession, tokenizer: GenaiTokenizer) -> str:
    session.reset()
    session.append(tokenizer.chat([{"role": "user", "content": _QUESTION}]))
    return tokenizer.decode(list(session.generate(_REPLY_TOKENS)))


def _open_stream(
    client: openai.OpenAI, name: str, tokens: int
) -> openai.Stream[openai.types.chat.ChatCompletionChunk]:
    return client.chat.completions.create(
        model=name,
        messages=[{"role": "user", "content": _QUESTION}],
        max_tokens=tokens,
        temperature=0,
        stream=True,
    )


def _ask_server(client: openai.OpenAI, name: str, tokens: int = _REPLY_TOKENS) -> str:
    chunks = _open_stream(client, name, tokens)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def _time_reply(ask: Callable[[], str], wanted: str) -> float:
    start = time.perf_counter()
    if ask() != wanted:
        sys.exit("The replies differ.")
    return time.perf_counter() - start


def _join_crowd(client: openai.OpenAI, name: str, wanted: str, number: int) -> str:
    try:
        if number % 3 == 0:
            _open_stream(client, name, _REPLY_TOKENS).close()
            return "hung up"
        reply = _ask_server(client, name, _CROWD_TOKENS)
    except openai.RateLimitError:
        return "refused"
    return "right" if reply and wanted.startswith(reply) else "wrong"


def _rows(twin: Path) -> Iterator[tuple[str, str]]:
    ask_directly = partial(_ask_directly, load_model(twin).start(), GenaiTokenizer(twin))
    wanted = ask_directly()
    with _serve(twin) as (client, worker):
        ask_server = partial(_ask_server, client, twin.name)
        ratios = [
            _time_reply(ask_server, wanted) / _time_reply(ask_directly, wanted)
            for _ in range(_TURNS)
        ]
        yield "Time of a streamed reply, against the session alone", f"{median(ratios):.3f}"
        for crowd in range(1, _CROWDS + 1):
            with ThreadPoolExecutor(_CLIENTS) as pool:
                ends = list(
                    pool.map(partial(_join_crowd, client, twin.name, wanted), range(_CLIENTS))
                )
            counts = ", ".join(f"{ends.count(end)} {end}" for end in sorted(set(ends)))
            yield f"Crowd {crowd}: {counts}", f"{worker.memory_info().rss / 1e6:.0f} MB"


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("twin", type=Path, help="a language model's twin")
    print_table(("Measure", "Result"), _rows(parser.parse_args().twin.resolve()))


if __name__ == "__main__":
    main()
