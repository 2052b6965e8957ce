"""The bodies of OpenAI's requests. A field that changes no answer, such as `user`, is ignored."""

from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictBytes, model_validator
from pydantic_core import from_json

from npu_assets.text.chat_template import Message

_MOST_INPUTS = 2048
_NEUTRAL = {
    "n": 1,
    "best_of": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
    "logit_bias": {},
    "suffix": "",
    "functions": [],
}
"""These fields would change the answer and are not offered, so only these values pass."""


def _as_list(value: object) -> object:
    """One text, or one list of token ids, stands for a list of one."""
    is_ids = isinstance(value, list) and bool(value) and type(value[0]) is int
    return [value] if isinstance(value, str) or is_ids else value


Inputs = Annotated[
    list[str] | list[list[int]],
    BeforeValidator(_as_list),
    Field(min_length=1, max_length=_MOST_INPUTS),
]


class Request(BaseModel):
    """Every request names a model. A field that is null counts as left out."""

    model_config = ConfigDict(allow_inf_nan=False)

    model: str

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        given = {key: value for key, value in body.items() if value is not None}
        for key, neutral in _NEUTRAL.items():
            if given.get(key, neutral) != neutral:
                raise ValueError(f"`{key}` is not supported. Leave it out")
        return given


class StreamOptions(BaseModel):
    """These options are for a streamed reply."""

    include_usage: bool | None = None


class GenerationRequest(Request):
    """Chats and completions share these fields. Sampling is the folder's own unless it is given."""

    max_tokens: int | None = Field(default=None, ge=0)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)
    """This is not OpenAI's, but clients of local servers send it. 0 and -1 set no limit."""
    seed: int | None = None
    stop: Annotated[list[Annotated[str, Field(max_length=256)]], BeforeValidator(_as_list)] = Field(
        default_factory=list, max_length=16
    )
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class CompletionRequest(GenerationRequest):
    """This is the body of /v1/completions."""

    prompt: Inputs
    max_tokens: int = Field(default=16, ge=0)
    echo: bool = False
    logprobs: int | None = Field(default=None, ge=0, le=20)


class TextPart(BaseModel):
    """This part of a message is text."""

    type: Literal["text"]
    text: str


class ImageUrl(BaseModel):
    """A picture comes as a `data:` URL, since the server fetches nothing."""

    url: str


class ImagePart(BaseModel):
    """This part of a message is a picture."""

    type: Literal["image_url"]
    image_url: ImageUrl


class FunctionCall(BaseModel):
    """This is what an earlier reply asked of a tool, with the arguments as JSON text."""

    name: str
    arguments: str = "{}"


class EarlierCall(BaseModel):
    """This is a tool call of an earlier reply."""

    id: str = ""
    function: FunctionCall

    def for_template(self) -> dict[str, Any]:
        """Return the call as chat templates take it, with its arguments as an object."""
        function: dict[str, Any] = self.function.model_dump()
        with suppress(ValueError):  # unlike `json`, this refuses half a surrogate pair
            function["arguments"] = from_json(self.function.arguments.strip() or "{}")
        return {"id": self.id, "type": "function", "function": function}


class ChatMessage(BaseModel):
    """This is one message of a chat."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[EarlierCall] | None = None

    @property
    def picture_urls(self) -> list[str]:
        """The URLs of the message's pictures."""
        parts = self.content if isinstance(self.content, list) else []
        return [part.image_url.url for part in parts if isinstance(part, ImagePart)]

    def for_template(self) -> Message:
        """Return the message in the form that `transformers` gives to a chat template."""
        message = self.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
        message["role"] = "system" if self.role == "developer" else self.role
        message["content"] = self.content or ""
        if isinstance(self.content, list):
            parts = [
                part.model_dump() if isinstance(part, TextPart) else {"type": "image"}
                for part in self.content
            ]
            message["content"] = parts if self.picture_urls else "".join(p["text"] for p in parts)
        if self.tool_calls:
            message["tool_calls"] = [call.for_template() for call in self.tool_calls]
        return message


class Function(BaseModel):
    """This describes a tool. Keys that a template may show, such as `description`, are kept."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(BaseModel):
    """A tool is a function that the model may call."""

    type: Literal["function"] = "function"
    function: Function


class NamedSchema(BaseModel):
    """This holds the schema of a `response_format`."""

    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    """This says whether the reply must be JSON, and of which schema."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and not self.json_schema:
            raise ValueError("the type json_schema needs `json_schema`")
        return self

    @property
    def definition(self) -> dict[str, Any] | None:
        """The schema that the reply must fit, if any."""
        if self.type == "json_schema" and self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class ChatRequest(GenerationRequest):
    """This is the body of /v1/chat/completions."""

    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    tools: list[Tool] = Field(default_factory=list, max_length=128)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)


class EmbeddingRequest(Request):
    """This is the body of /v1/embeddings."""

    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class TranscriptionRequest(Request):
    """This is the form of /v1/audio/transcriptions."""

    file: StrictBytes
    language: str | None = None
    response_format: Literal["json", "text", "verbose_json"] = "json"
    prompt: Literal[""] = ""
    streaming: Literal["false"] = Field(default="false", alias="stream")
