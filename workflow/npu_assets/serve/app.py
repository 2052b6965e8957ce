"""The endpoints under /v1, each of which reads a request and hands its work to a model."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as Http
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from npu_assets.serve.chat import answer_chat
from npu_assets.serve.completions import complete
from npu_assets.serve.embeddings import embed
from npu_assets.serve.errors import ApiError
from npu_assets.serve.guard import Access, Guard
from npu_assets.serve.language_model import LanguageModel
from npu_assets.serve.models import Served
from npu_assets.serve.reply import Reply, Work
from npu_assets.serve.requests import (
    ChatRequest,
    CompletionRequest,
    EmbeddingRequest,
    Request,
    TranscriptionRequest,
)
from npu_assets.serve.transcriptions import transcribe
from npu_assets.speech.transcriber import Transcriber
from npu_runner.encoder.model import Encoder

R = TypeVar("R", bound=Request)
M = TypeVar("M")

_LONGEST_NAME_SHOWN, _MOST_FIELDS = 200, 32


def _find_model(http: Http, name: str) -> Served:
    models: Mapping[str, Served] = http.app.state.models
    if name not in models:
        message = f"There is no model '{name[:_LONGEST_NAME_SHOWN]}'. Name {' or '.join(models)}."
        raise ApiError(message, status=404, code="model_not_found", param="model")
    return models[name]


async def _list_models(http: Http) -> Response:
    listed = [served.describe() for served in http.app.state.models.values()]
    return JSONResponse({"object": "list", "data": listed})


async def _describe_model(http: Http) -> Response:
    return JSONResponse(_find_model(http, http.path_params["name"]).describe())


async def _read_form(http: Http) -> dict[str, str | bytes]:
    async with http.form(max_files=1, max_fields=_MOST_FIELDS) as form:
        return {key: v if isinstance(v, str) else await v.read() for key, v in form.items()}


def _route(
    path: str, body: type[R], kind: type[M], work: Callable[[M, R], Work], *, is_form: bool = False
) -> Route:
    """Return an endpoint that takes this `body`, for models of this `kind`."""

    async def answer(http: Http) -> Response:
        if is_form:
            request = body.model_validate(await _read_form(http))
        else:
            request = body.model_validate_json(await http.body())
        served = _find_model(http, request.model)
        steps = work(served.require(kind, path), request)
        return Reply(steps, served.turn, stream=getattr(request, "stream", False))

    return Route(path, answer, methods=["POST"])


def _word_invalid(error: ValidationError) -> ApiError:
    """Of a union's errors, the one that reached deepest is the one that was meant."""
    fault = max(error.errors(include_input=False), key=lambda fault: len(fault["loc"]))
    param = ".".join(str(key) for key in fault["loc"] if type(key) is int or "[" not in str(key))
    cause = fault["msg"].removeprefix("Value error, ")
    return ApiError(f"{param}: {cause}." if param else f"{cause}.", param=param or None)


async def _refuse(http: Http, error: Any) -> Response:
    if isinstance(error, ValidationError):
        error = _word_invalid(error)
    elif isinstance(error, HTTPException):
        message = f"{http.method} {http.url.path}: {error.detail}"
        error = ApiError(message, status=error.status_code)
    elif isinstance(error, ClientDisconnect):
        error = ApiError("The request was cut off.")
    response: Response = error.to_response()
    return response


def make_app(models: Mapping[str, Served], access: Access) -> ASGIApp:
    """Return the application that serves these models to those who have `access`."""
    routes = [
        Route("/v1/models", _list_models),
        Route("/v1/models/{name}", _describe_model),
        _route("/v1/chat/completions", ChatRequest, LanguageModel, answer_chat),
        _route("/v1/completions", CompletionRequest, LanguageModel, complete),
        _route("/v1/embeddings", EmbeddingRequest, Encoder, embed),
        _route(
            "/v1/audio/transcriptions", TranscriptionRequest, Transcriber, transcribe, is_form=True
        ),
    ]
    refused = (ApiError, ValidationError, HTTPException, ClientDisconnect)
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(refused, _refuse))
    app.state.models = models
    return Guard(app, access)
