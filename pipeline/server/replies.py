"""What is read of a server's reply. Servers leave out much of what OpenAI's own has."""

from typing import Annotated

from pydantic import AfterValidator, AliasChoices, BaseModel, Field, FiniteFloat


def _storable(text: str) -> str:
    """JSON can spell half a character, where an answer was cut off. A tokenizer shows U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


Text = Annotated[str, AfterValidator(_storable)]


class Token(BaseModel):
    token: str
    logprob: float | None = None  # JSON has no minus infinity


class Step(Token):
    """A generated token, and the likeliest ones at its place."""

    top_logprobs: list[Token] | None = None


class _Logprobs(BaseModel):
    content: list[Step] | None = None


class _Message(BaseModel):
    content: Text | None = None
    refusal: str | None = None
    reasoning: Text | None = Field(
        default=None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )


class Completion(BaseModel):
    message: _Message
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None

    @property
    def steps(self) -> list[Step]:
        return (self.logprobs and self.logprobs.content) or []


class _PromptDetails(BaseModel):
    cached_tokens: int | None = None


class Usage(BaseModel):
    prompt_tokens: int | None = Field(default=None, ge=0, lt=2**40)
    completion_tokens: int | None = Field(default=None, ge=0, lt=2**40)
    prompt_tokens_details: _PromptDetails | None = None

    @property
    def prefill_tokens(self) -> int:
        """Those of the prompt that the server does not say were cached."""
        cached = self.prompt_tokens_details and self.prompt_tokens_details.cached_tokens
        return max(0, (self.prompt_tokens or 0) - (cached or 0))


class ChatReply(BaseModel):
    choices: list[Completion] = Field(min_length=1)
    usage: Usage | None = None


class _Segment(BaseModel):
    start: FiniteFloat
    end: FiniteFloat
    text: Text


class Transcript(BaseModel):
    text: Text
    segments: list[_Segment] | None = None
    language: Text | None = None
