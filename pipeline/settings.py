"""The parts of a job that the stages read."""

from pydantic import BaseModel, ByteSize, ConfigDict, Field, PositiveInt


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Sampling(Settings):
    max_tokens: PositiveInt = 256
    temperature: float = Field(default=0.0, ge=0)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=0)
    seed: int = 0


class EngineSettings(Settings):
    """Sizes left out are chosen from the device and its free memory."""

    kv_tokens: PositiveInt | None = None
    batch_tokens: PositiveInt | None = None
    max_sequences: PositiveInt | None = None
    block_tokens: PositiveInt = 16
    prefix_cache: bool = True


class Limits(Settings):
    """Caps on one media item."""

    bytes: ByteSize = Field(default=ByteSize(8 * 10**9), gt=0)
    pixels: PositiveInt = 250_000_000
