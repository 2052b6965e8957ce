"""A request's work runs here: one at a time on each model, a step at a time, off the event loop."""

import json
import logging
from collections.abc import Generator
from contextlib import closing, suppress
from typing import Any

import anyio
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from npu_assets.base.errors import BuildError
from npu_assets.serve.errors import ApiError

Event = dict[str, Any] | Response
Work = Generator[Event | None, None, None]
"""Work yields the chunks of a stream, or else one whole answer. It also yields `None` wherever it
can stop, should the client have hung up."""

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
_SEND_SECONDS = 30  # a client that stops reading would hold the model


def _advance(work: Work) -> tuple[Event | None] | None:
    """Return the next event in a tuple, or `None` at the end."""
    try:
        return (next(work),)
    except StopIteration:
        return None
    except BuildError as error:
        raise ApiError(str(error)) from None
    except ApiError:
        raise
    except Exception as error:  # the runtimes' and tokenizers' exceptions share no narrower base
        logging.getLogger("uvicorn.error").error("The runtime failed: %r", error)
        raise ApiError("The runtime failed. See the server's output.", status=500) from None


class Reply(Response):
    """A reply waits for its model's `turn`, and does its work for as long as the client listens."""

    def __init__(self, work: Work, turn: anyio.Lock, *, stream: bool = False) -> None:
        super().__init__()
        self._work, self._turn, self._is_stream = work, turn, stream
        self._has_started = False

    async def _send_chunk(self, send: Send, data: str, *, more: bool = True) -> None:
        if not self._has_started:  # only now, so that a refusal can still have its own status
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            self._has_started = True
        body = f"data: {data}\n\n".encode()
        with anyio.fail_after(_SEND_SECONDS):
            await send({"type": "http.response.body", "body": body, "more_body": more})

    async def _do_work(self, send: Send) -> Event | None:
        """Send each chunk of a stream, or else return the whole answer."""
        answer = None
        async with self._turn:
            with closing(self._work):
                while step := await anyio.to_thread.run_sync(_advance, self._work):
                    if step[0] and self._is_stream:
                        await self._send_chunk(send, json.dumps(step[0]))
                    elif step[0]:
                        answer = step[0]
        return answer

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            answer = await self._do_work(send)
        except ApiError as error:
            if self._has_started:
                await self._send_chunk(send, json.dumps(error.body), more=False)
                return
            answer = error.to_response()
        if answer:
            response = answer if isinstance(answer, Response) else JSONResponse(answer)
            await response(scope, receive, send)
        else:
            await self._send_chunk(send, "[DONE]", more=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer the request, unless the client hangs up first."""

        async def stop_on_hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            group.cancel_scope.cancel()

        async with anyio.create_task_group() as group:
            group.start_soon(stop_on_hang_up)
            with suppress(TimeoutError):
                await self._answer(scope, receive, send)
            group.cancel_scope.cancel()
