"""The server takes its address, loads its models and then runs until it is interrupted."""

import os
import socket
from collections.abc import Sequence
from pathlib import Path

import uvicorn

from npu_assets.base.errors import BuildError
from npu_assets.base.progress import say
from npu_assets.serve.app import make_app
from npu_assets.serve.guard import Access, is_loopback
from npu_assets.serve.models import load_models

KEY_VARIABLE = "NPU_ASSETS_API_KEY"
_SHUTDOWN_SECONDS = 2


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise BuildError(
            f"Cannot listen on {host}, port {port}: {cause}. Choose another --host or --port."
        ) from error


def serve(
    folders: Sequence[Path], *, host: str, port: int, names: Sequence[str], queue: int
) -> None:
    """Serve the folders' models. Clients may also know the server by `names`."""
    key = os.environ.get(KEY_VARIABLE, "").strip() or None
    if not (key or is_loopback(host)):
        raise BuildError(
            f"Other machines could reach '{host}', so it needs an API key. Put one in"
            f" {KEY_VARIABLE}, or leave --host out."
        )
    own_names = [host, socket.gethostname()] if key else []
    access = Access(key, frozenset(name.lower() for name in (*names, *own_names)), queue)
    with _listen(host, port) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        models = load_models(folders)
        config = uvicorn.Config(
            make_app(models, access),
            log_level="warning",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        address = f"[{host}]" if ":" in host else host
        say(f"Serving {', '.join(models)} at http://{address}:{listener.getsockname()[1]}/v1")
        uvicorn.Server(config).run([listener])
