"""`validation:` settings: which checks gate publishing, and their thresholds."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from npu_assets.config.fields import AnyCase, MayBeExample, Settings, Text, UserPath, fault_at

Evidence = Literal["structure-only", "twin", "emulated-recompile", "emulated", "device"]


class Validation(Settings):
    """These settings choose the checks that gate publishing, for any kind of model."""

    require: Annotated[Evidence, AnyCase] = "structure-only"
    """The weakest verdict that may be published. A failed check always stops publishing."""
    emulator: bool = True
    """Run the emulator level."""
    max_memory_mb: int | None = Field(default=None, gt=0)
    """The device memory that weights, cache and spill-fill buffers may take together."""


class Answer(Settings):
    """The model's reply to this prompt must contain the given text."""

    prompt: Text
    """A user's message."""
    contains: Text = Field(min_length=1)
    """Text that the greedy reply must hold, in any letter case."""
    max_tokens: int = Field(default=16, ge=1, le=4096)
    """The longest reply to wait for."""


class LlmValidation(Validation):
    """These settings choose a language model's checks, and their thresholds."""

    twin: bool = True
    """Run the twin level, where the source has a twin."""
    text: UserPath | None = None
    """Evaluation text of at least 512 tokens, not used for calibration; or a .jsonl file."""
    max_kl: PositiveFloat | None = None
    """Twin against float: mean KL divergence over the text. The default depends on precision."""
    max_generation_kl: PositiveFloat | None = None
    """The same over the tokens generated in each scenario. The default depends on precision."""
    max_emulator_kl: PositiveFloat = 0.02
    """Emulator or device against twin: mean KL divergence."""
    min_replay_sqnr_db: PositiveFloat = 20
    """Device against twin: the signal-to-noise ratio of each output of each graph."""
    answers: tuple[Answer, ...] = ()
    """Prompts, and what their replies must contain."""
    tasks: Annotated[UserPath, MayBeExample] | None = None
    """A .jsonl file of questions and right answers, scored in float, on the twin and on devices."""
    max_task_drop: float | None = Field(default=None, ge=0, le=1)
    """The share of `tasks` by which the score may fall short of the float model's."""

    @model_validator(mode="after")
    def _gates_something(self) -> Self:
        if self.max_task_drop is not None and not self.tasks:
            raise fault_at("max_task_drop", "Name a file under `tasks`, or remove max_task_drop.")
        return self
