"""Before its body is read, a request is held to who may ask, how many at once, and how much."""

import ipaddress
import secrets
from dataclasses import dataclass
from urllib.parse import urlsplit

import anyio
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from npu_assets.serve.errors import ApiError

MAX_BODY_BYTES = 25 << 20
_BODY_SECONDS = 120


def is_loopback(host: str) -> bool:
    """Tell whether a host's name or address can only mean this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


@dataclass(frozen=True)
class Access:
    """These settings say who may use the server, and how many at once."""

    api_key: str | None
    names: frozenset[str]
    """A request's Host may be one of these, in lower case, as well as localhost or an address."""
    queue: int

    def admits_host(self, header: str) -> bool:
        """Tell whether a Host is ours. A web page can point a name of its own at any address."""
        try:
            host = urlsplit(f"//{header}").hostname or ""
        except ValueError:
            return False
        return is_loopback(host) or host in self.names or (bool(self.api_key) and _is_address(host))

    def admits_key(self, header: str) -> bool:
        """Tell whether an Authorization header holds the key, if one is needed."""
        scheme, _, given = header.partition(" ")
        return not self.api_key or (
            scheme.lower() == "bearer"
            and secrets.compare_digest(given.encode("latin-1"), self.api_key.encode())
        )


def _refuse_size() -> ApiError:
    message = f"The request is over the limit of {MAX_BODY_BYTES >> 20} MiB. Send less at a time."
    return ApiError(message, status=413, code="request_too_large")


def _limit_body(receive: Receive) -> Receive:
    """A body of unstated length is counted as it comes, and one that stalls gives up its place."""
    size, deadline = 0, anyio.current_time() + _BODY_SECONDS
    is_whole = False

    async def receive_within_limits() -> Message:
        nonlocal size, is_whole
        if is_whole:
            return await receive()
        with anyio.CancelScope(deadline=deadline):
            message = await receive()
            size += len(message.get("body", b""))
            is_whole = not message.get("more_body")
            if size > MAX_BODY_BYTES:
                raise _refuse_size()
            return message
        raise ApiError(f"The request did not arrive within {_BODY_SECONDS} s.", status=408)

    return receive_within_limits


class Guard:
    """This middleware refuses requests. With no CORS header, no web page can read a reply."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access
        self._admitted = 0

    def _find_refusal(self, headers: Headers, is_work: bool) -> ApiError | None:
        if not self._access.admits_host(headers.get("host", "")):
            message = "The Host header is not this server's. If it should be, pass --allow-host."
            return ApiError(message, status=403, code="invalid_host")
        if not self._access.admits_key(headers.get("authorization", "")):
            message = "The API key is wrong or missing. Send it as `Authorization: Bearer KEY`."
            return ApiError(message, status=401, code="invalid_api_key")
        if headers.get("origin", "").startswith(("http", "null")) and not self._access.api_key:
            message = "Web pages may not use a server that has no API key."
            return ApiError(message, status=403, code="invalid_origin")
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return _refuse_size()
        if is_work and self._admitted >= self._access.queue:
            message = f"{self._admitted} requests are already waiting. Try again, or raise --queue."
            return ApiError(message, status=429, code="queue_full")
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Refuse a request, or pass it on and count it until it is answered."""
        is_work = scope["method"] == "POST"
        if refusal := self._find_refusal(Headers(scope=scope), is_work):
            await refusal.to_response()(scope, receive, send)
        elif not is_work:
            await self._app(scope, receive, send)
        else:
            self._admitted += 1
            try:
                await self._app(scope, _limit_body(receive), send)
            finally:
                self._admitted -= 1
