"""What a host does for interactive runs: the operations that the server queues, and their outcomes.

A host's process keeps one base model loaded. Its supervisor sends it `Request`s over a Unix socket and reads `Reply`s,
each as one line of JSON. Folders are relative to the work folder; the supervisor fills and uploads them.
"""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, FiniteFloat

from tuneyard.common.errors import UserError
from tuneyard.common.schema import Message
from tuneyard.spec.job import Tuning

LossName = Literal["cross_entropy", "importance_sampling", "ppo", "cispo", "dro"]


class HostTask(Message):
    version: Literal[1] = 1
    kind: Literal["host"] = "host"
    model_name: str
    model_path: Path
    model_revision: str | None = None
    base_weights: str | None = None
    """As in `TrainerTask`."""
    socket: Path = Path()
    """Where the supervisor listens. The process connects once the model is loaded, and from then on ends only when
    the connection does, so that runs can still be saved after a request to stop."""
    cpu: bool = False


class Adapter(Message):
    rank: int = Field(32, ge=1, le=1024)
    alpha: float = Field(32, gt=0, le=100_000)
    seed: int = Field(0, ge=0, lt=2**63)
    """The first weights are those that PEFT draws on the CPU after `torch.manual_seed(seed)`."""
    train_attention: bool = True
    train_mlp: bool = True
    train_head: bool = False
    target_modules: Literal["all", "auto"] | list[str] | None = None
    """For a job's adapter whose layers the three flags do not describe exactly. It then counts in their place."""

    @classmethod
    def of(cls, tuning: Tuning) -> Self:
        targets = tuning.target_modules
        named = isinstance(targets, str) or not set(targets) <= {"attention", "mlp", "head"}
        groups = [] if isinstance(targets, str) else targets
        return cls(
            rank=tuning.rank,
            alpha=tuning.alpha or 2 * tuning.rank,
            train_attention=named or "attention" in groups,
            train_mlp=named or "mlp" in groups,
            train_head="head" in groups,
            target_modules=targets if named else None,
        )

    @property
    def groups(self) -> list[str]:
        wanted = {"attention": self.train_attention, "mlp": self.train_mlp, "head": self.train_head}
        return [group for group in wanted if wanted[group]]

    @property
    def tuning(self) -> Tuning:
        """The settings with which a job goes on training it. Raises `UserError` if it trains nothing."""
        if not (targets := self.target_modules or self.groups):
            raise UserError("The adapter would train nothing. Train the attention layers, the MLP or the output head.")
        return Tuning(rank=self.rank, alpha=self.alpha, target_modules=targets)


class Open(Message):
    """Give the run a new adapter and optimizer, in place of any that it has."""

    type: Literal["open"] = "open"
    adapter: Adapter


class Load(Message):
    """Give the run a saved adapter, whose own rank and layers then count, in place of any that it has."""

    type: Literal["load"] = "load"
    folder: str
    with_optimizer: bool
    """Possible only if `Save` wrote the optimizer too."""


class Tensor(Message):
    # Without fail_fast, an error would be built for every fraction before the second type is tried.
    data: Annotated[list[int], Field(fail_fast=True)] | list[FiniteFloat]
    shape: list[int] | None = None


class Datum(Message):
    tokens: list[int]
    inputs: dict[str, Tensor]
    """`target_tokens`, already shifted, and what the loss reads: `weights`, or `logprobs` and `advantages`."""


class Forward(Message):
    type: Literal["forward"] = "forward"
    data: list[Datum]
    loss: LossName
    loss_settings: dict[str, FiniteFloat] = {}
    backward: bool
    """Add the gradient of the summed loss to the run's."""


class OptimStep(Message):
    """A step of AdamW. With no gradient pending it changes nothing."""

    type: Literal["optim_step"] = "optim_step"
    learning_rate: FiniteFloat = Field(ge=0)
    beta1: float = Field(ge=0, lt=1)
    beta2: float = Field(ge=0, lt=1)
    eps: FiniteFloat = Field(gt=0)
    weight_decay: FiniteFloat = Field(0, ge=0)
    max_grad_norm: FiniteFloat = Field(0, ge=0)
    """0 clips nothing."""


class Save(Message):
    """Write the adapter as PEFT does, so that it can be exported, or trained on by a job."""

    type: Literal["save"] = "save"
    folder: str
    with_optimizer: bool
    """Also the optimizer's state and any gradient that awaits a step, in files named `optimizer*`."""


class Sample(Message):
    """Needs no run: it reads saved weights, or with no `folder` the base model."""

    type: Literal["sample"] = "sample"
    folder: str | None = None
    prompt: list[int]
    images: dict[str, str] = {}
    """The files of the prompt's images in base64, by their hashes."""
    image_size: int | None = None
    """The `training.image_size` that the prompt was rendered with."""
    count: int = Field(1, ge=1, le=1024)
    max_tokens: int | None = Field(None, ge=1)
    """Default: until the context is full."""
    temperature: FiniteFloat = Field(1, ge=0)
    top_k: int | None = Field(None, ge=1)
    top_p: float = Field(1, gt=0, le=1)
    presence_penalty: FiniteFloat = Field(0, ge=-2, le=2)
    frequency_penalty: FiniteFloat = Field(0, ge=-2, le=2)
    """Taken off a token's logit for each time that it was drawn, and `presence_penalty` once."""
    logit_bias: dict[int, Annotated[FiniteFloat, Field(ge=-100, le=100)]] = {}
    seed: int | None = None
    stop_tokens: list[int] | None = None
    """Default: the model's own."""
    stop_texts: list[str] = []
    grammar: str | None = None
    """What each reply must spell, in llguidance's Lark syntax."""
    prompt_logprobs: bool = False
    top_prompt_logprobs: int = Field(0, ge=0, le=100)
    """With `prompt_logprobs`, how many of the likeliest tokens to name beside each of the prompt's."""
    top_logprobs: int = Field(0, ge=0, le=100)
    """How many of the likeliest tokens to name beside each one that is drawn."""
    streamed: bool = False
    """Send `Drawn` replies on the way."""
    watched: bool = False
    """A person is reading along, so it goes ahead of the samples that wait for a place in the batch."""


class Close(Message):
    """Forget the run's adapter and optimizer."""

    type: Literal["close"] = "close"


class Abandon(Message):
    """Sent with the id of a sample that nobody waits for any more, which gets its `Sampled` with what was drawn."""

    type: Literal["abandon"] = "abandon"


class Serve(Message):
    """The host will stay loaded for long enough to be worth starting vLLM for its chats. It gets no reply."""

    type: Literal["serve"] = "serve"


Operation = Annotated[
    Open | Load | Forward | OptimStep | Save | Sample | Close | Abandon | Serve, Field(discriminator="type")
]


class Request(Message):
    id: str
    run: str | None = None
    """A run's requests are done in the order in which they came."""
    operation: Operation


class Done(Message):
    type: Literal["done"] = "done"
    adapter: Adapter | None = None
    """After `Open` and `Load`: what the run now has."""


class Forwarded(Message):
    type: Literal["forwarded"] = "forwarded"
    logprobs: list[Tensor]
    """For each datum, the log-probability of every target."""
    loss_sum: FiniteFloat
    weight_sum: FiniteFloat
    """What a mean divides by: of `weights`, or the count of targets whose advantage is not 0."""


class Stepped(Message):
    type: Literal["stepped"] = "stepped"
    metrics: dict[str, FiniteFloat]
    """For the run's chart: `loss` (the mean since the last step), `learning_rate`, `grad_norm`, `tokens`, `seconds`.
    There is no `loss` when no gradient was pending."""


class Sequence(Message):
    tokens: list[int]
    """With the stop token or the stop text's tokens."""
    logprobs: list[FiniteFloat]
    """The model's own, as `Forward` gives them: before temperature, penalties and truncation."""
    top_logprobs: list[list[tuple[int, FiniteFloat]]] = []
    """If asked for, at each position: tokens with their log-probabilities, the likeliest first."""
    stop_reason: Literal["stop", "length"] | None = None


class Drawn(Message):
    """What each sequence has gained since the last one of these. Not the request's last reply."""

    type: Literal["drawn"] = "drawn"
    sequences: list[Sequence]


class Sampled(Message):
    type: Literal["sampled"] = "sampled"
    sequences: list[Sequence]
    prompt_logprobs: list[FiniteFloat | None] | None = None
    top_prompt_logprobs: list[list[tuple[int, FiniteFloat]]] = []
    """If asked for, as a sequence's `top_logprobs`. The first is empty, since nothing predicts that token."""


class Refused(Message):
    """The operation changed nothing, and the run can go on."""

    type: Literal["refused"] = "refused"
    message: str
    blame: Literal["user", "server"] = "user"


Outcome = Annotated[Done | Forwarded | Stepped | Drawn | Sampled | Refused, Field(discriminator="type")]


class Reply(Message):
    id: str
    outcome: Outcome
