"""`validation:` settings: which checks gate publishing, and their thresholds."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from npu_assets.config.fields import AnyCase, MayBeExample, Settings, Text, UserPath, fault_at

Evidence = Literal["structure-only", "twin", "emulated-recompile", "emulated", "device"]


class Validation(Settings):
    """Every entry takes these settings under `validation`."""

    require: Annotated[Evidence, AnyCase] = "structure-only"
    """The weakest verdict that may be published. A failed check always stops publishing."""
    emulator: bool = True
    """Run the emulator level."""
    max_memory_mb: int | None = Field(default=None, gt=0)
    """The device memory that weights, cache and spill-fill buffers may take together. By default
    there is no limit."""


class Answer(Settings):
    """The model's reply to this prompt must contain the given text."""

    prompt: Text
    """A user's message."""
    contains: Text = Field(min_length=1)
    """Text that the greedy reply must hold, in any letter case."""
    max_tokens: int = Field(default=16, ge=1, le=4096)
    """The longest reply to wait for."""


class LlmValidation(Validation):
    """A language model takes these further settings under `validation`."""

    twin: bool = True
    """Run the twin level. Only `source: local` has one."""
    text: UserPath | None = None
    """A text file or a `.jsonl` file to evaluate on, in place of the built-in text. It needs at
    least 512 tokens, of which the first 768 are scored, and must not have been calibrated on."""
    max_kl: PositiveFloat | None = None
    """The limit of the check `quality`: the twin's mean KL divergence from float over `text`.

    The default is 0.02 at `w8a16` and 0.08 at `w4a16`, or 0.13 with `bits` under 4.5 or a 4-bit
    head. The defaults of all the twin's limits leave room beyond what SmolLM2 measures, so set your
    own for a model that loses more.
    """
    max_generation_kl: PositiveFloat | None = None
    """The limit of the check `generation`: the same divergence over the tokens of each scenario.
    The default is 0.05 at `w8a16` and 0.16 at `w4a16`, or 0.25 with fewer bits."""
    max_emulator_kl: PositiveFloat = 0.02
    """The limit of the checks `agreement` and `genie_agreement`: the mean KL divergence of the
    emulator or a device from the twin."""
    min_replay_sqnr_db: PositiveFloat = 20
    """The limit of a device's check `replay`: the SQNR of each output of each graph against the
    twin, in dB."""
    answers: tuple[Answer, ...] = ()
    """Prompts, and what their replies must contain. The twin and each device with Python are asked.
    Without any, one sample reply must not be empty."""
    tasks: Annotated[UserPath, MayBeExample] | None = None
    """A `.jsonl` file of up to 5,000 questions with their right answers. `example:tasks.jsonl` is a
    shipped one.

    The float model, the twin and each device that runs GenAI answer greedily, in the model's chat
    template, with thinking off where that has `enable_thinking`. A line has these keys. Others,
    such as `id`, are ignored, unless they look like a misspelling of one that judges:

    - `prompt` is one question. In its place, `messages` is a chat that awaits the reply, and may
      come with `tools`.
    - For Whisper, `audio` takes their place. It is the path of a recording, from the file's folder.
    - `contains` or `equals` is text that the reply must hold, or be. Case and runs of spaces do not
      count. If `equals` is an object or a list, the reply must be that JSON.
    - `regex` must be found in the reply. Anchor it with `^` and `$` to match all of it.
    - `json_schema` must fit the reply, which must be JSON and nothing else.
    - `tool_call` has the `name`, and perhaps the `arguments`, of the one call that it must make.
    - A line may have several of those, and all must hold. With `constrained: true`, decoding is
      held to its `regex`, its `json_schema` or a call of any of its `tools`, in float too.
    - In their place, `choices` lists replies, and the one whose tokens are likeliest together must
      be `answer`. That is a choice's text or its place from 0; among numbers, a value comes before
      a place. A choice that begins another, as 1 begins 10, counts only where it does not go on.
      Longer choices are less likely, so keep them alike.
    - `max_tokens` is the longest reply, 32 by default, and 256 for JSON or a call.
    """
    max_task_drop: float | None = Field(default=None, ge=0, le=1)
    """The limit of the check `tasks`: the float model's share of right answers, less the quantised
    model's.

    A question that float also misses therefore fails nothing. By default there is no limit.
    Binaries from elsewhere have no float model here, so nothing gates their score.
    """

    @model_validator(mode="after")
    def _gates_something(self) -> Self:
        if self.max_task_drop is not None and not self.tasks:
            raise fault_at("max_task_drop", "Name a file under `tasks`, or remove max_task_drop.")
        return self
