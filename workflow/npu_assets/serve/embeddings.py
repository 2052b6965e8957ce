"""/v1/embeddings gives sentence embeddings. A text that is too long is refused, and never cut."""

import base64

from npu_assets.serve.errors import ApiError
from npu_assets.serve.reply import Work
from npu_assets.serve.requests import EmbeddingRequest
from npu_runner.encoder.model import Encoder

_MOST_CHARACTERS_A_TOKEN = 128


def _require_fit(encoder: Encoder, index: int, text: object) -> str:
    if not isinstance(text, str):
        raise ApiError("Send texts. Token ids belong to another tokenizer.", param="input")
    length = encoder.settings["text"]["length"]
    if len(text) > length * _MOST_CHARACTERS_A_TOKEN or encoder.tokenize([text]).dropped:
        raise ApiError(
            f"This model's maximum context length is {length} tokens, and input {index} has more."
            " Cut it in pieces, or build with a longer context_length.",
            code="context_length_exceeded",
            param="input",
        )
    return text


def embed(encoder: Encoder, request: EmbeddingRequest) -> Work:
    """Embed each of the request's texts."""
    data, tokens = [], 0
    for index, text in enumerate(request.input):
        try:
            [vector], [count], _ = encoder.embed([_require_fit(encoder, index, text)])
        except ValueError as error:
            raise ApiError(str(error), param="input") from None
        if request.dimensions not in (None, len(vector)):
            raise ApiError(f"This model gives {len(vector)} dimensions.", param="dimensions")
        is_packed = request.encoding_format == "base64"
        values = (
            base64.b64encode(vector.astype("<f4").data).decode() if is_packed else vector.tolist()
        )
        data.append({"object": "embedding", "index": index, "embedding": values})
        tokens += count
        yield None
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    yield {"object": "list", "data": data, "model": request.model, "usage": usage}
