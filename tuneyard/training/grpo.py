"""GRPO: TRL's advantages and loss, on our replies and the primitive's log-probabilities."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOConfig, GRPOTrainer

from tuneyard.data.render import TokenSequence
from tuneyard.data.tokens import TokenRow
from tuneyard.spec.errors import UserError
from tuneyard.spec.events import RolloutGroup, RolloutReply
from tuneyard.training.rollout_scoring import score_replies
from tuneyard.training.rollouts import RolloutLog, has_signal, rollout_metrics
from tuneyard.training.samples import Question
from tuneyard.training.session import Session
from tuneyard.training.signal_check import SignalCheck
from tuneyard.training.stepwise import Stepwise, StepWork, make_config
from tuneyard.training.vllm_sampler import LARGEST_GAP

# Keeps these draws apart from other uses of the job's seed.
SAMPLING_STREAM = 3
# Our names for the means over reply tokens that TRL's loss reports, with a KL weight and with vLLM.
TOKEN_METRICS = {"kl": "kl", "sampler_gap": "sampling/sampling_logp_difference/mean"}


class GrpoTrainer(Stepwise, GRPOTrainer):
    def __init__(self, session: Session) -> None:
        grpo, ranks = session.grpo, session.hardware.ranks
        replies = session.spec.training.batch_size * grpo.group_size
        if replies % ranks:
            raise UserError(
                f"A step's {replies} replies cannot be shared equally among {ranks} devices. "
                "Change training.batch_size or grpo.group_size."
            )
        self._replies_per_rank = replies // ranks
        config = make_config(
            GRPOConfig,
            session,
            per_device_train_batch_size=self._replies_per_rank,
            num_generations=grpo.group_size,
            max_completion_length=grpo.max_completion_tokens,
            temperature=grpo.temperature,
            loss_type=grpo.loss,
            # See `_loss_settings`.
            beta=0.0,
            use_vllm=False,
            # TRL's default takes one ratio for a whole reply, where rounding compounds until a long one has no weight.
            vllm_importance_sampling_mode="token_truncate",
            pad_to_multiple_of=None,
        )
        super().__init__(session, config, reward_funcs=_given_rewards)
        self._rollout_log = RolloutLog(session.events, session.plan.total_steps)
        self._signal_check = SignalCheck(grpo, session.events, session.plan.total_steps)
        self._warned_of_gap = False

    def plan_step(self, step: int, rows: Sequence[TokenRow]) -> StepWork:
        session, grpo = self.session, self.session.grpo
        # Each rank takes a run of the step's replies, which is the order in which TRL gathers their rewards.
        first = session.hardware.rank * self._replies_per_rank
        places = [divmod(reply, grpo.group_size) for reply in range(first, first + self._replies_per_rank)]
        own_rows = [rows[group] for group, _ in places]
        prompts = [row.sequences[0].tokens.tolist() for row in own_rows]
        seeds = [(session.spec.training.seed, SAMPLING_STREAM, step, *place) for place in places]
        self._replies, self._sampler_log_probs = self._sample(prompts, seeds)
        scored = score_replies(session, own_rows, self._replies)
        groups = self._gather_groups(rows, scored)
        self._report(step, groups)

        batch = self._generate_and_score_completions(
            [{"prompt": prompt, "total": reply.reward} for prompt, reply in zip(prompts, scored, strict=True)]
        )
        # The mean of equal rewards can be off by a rounding error, which TRL would scale up into an advantage.
        signals = [has_signal(group) for group in groups]
        batch["advantages"] *= batch["advantages"].new_tensor([signals[group] for group, _ in places])
        batch["reply"] = torch.arange(len(places))
        sequences = _unpad(
            torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1),
            torch.cat([batch["prompt_mask"], batch["completion_mask"]], dim=1),
            batch["completion_ids"].shape[1],
        )
        if grpo.kl_weight:
            reference = session.reference.log_probs(sequences, grpo.temperature)
            batch["ref_per_token_logps"] = pad_sequence(reference, batch_first=True)
            useful = list(range(len(places)))
        else:
            # Without a KL term, a reply without advantage adds nothing to the loss or its gradient.
            useful = batch["advantages"].nonzero()[:, 0].tolist()

        def one_pass(members: list[int]) -> dict[str, Any]:
            # `dapo` divides by the step's tokens. The others divide by the pass's replies, where we want the step's.
            weight = 1 if grpo.loss == "dapo" else len(members) / len(places)
            return _select(batch, [useful[index] for index in members]) | {"weight": weight}

        filler: dict[str, Any] = _select(batch, [0]) | {"weight": 0}
        filler["prompt_mask"][:, :-1] = filler["completion_mask"][:, 1:] = 0
        self._token_sums: dict[str, dict[int, tuple[float, int]]] = {name: {} for name in TOKEN_METRICS}
        self._step_metrics = rollout_metrics(groups)
        return StepWork(
            sequences=[sequences[index] for index in useful],
            inputs_of=one_pass,
            filler=filler,
            tokens=sum(session.hardware.gather(sum(map(len, sequences)))),
            samples=len(rows) * grpo.group_size,
            metrics=self._step_metrics,
        )

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> torch.Tensor:
        loss = super().training_step(model, inputs, num_items_in_batch)
        by_rank = self.session.hardware.gather(self._token_sums)
        for name in TOKEN_METRICS:
            if parts := [part for sums in by_rank for part in sums[name].values()]:
                total, tokens = map(sum, zip(*parts, strict=True))
                self._step_metrics[name] = total / tokens
        if (gap := self._step_metrics.get("sampler_gap", 0)) > LARGEST_GAP and not self._warned_of_gap:
            self._warned_of_gap = True
            self.session.events.warning(
                f"At step {inputs['step']}, vLLM's log-probabilities differ from the trained model's by {gap:.2f} nats "
                "a token, so it may lack the new weights. If sampler_gap stays high, set grpo.engine: builtin."
            )
        return loss

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        with self.local_metrics(), self._loss_settings():
            loss = super().compute_loss(model, inputs)
        for name, theirs in TOKEN_METRICS.items():
            if (means := self._metrics["train"].pop(theirs, None)) and inputs["weight"]:
                # By reply, so that a step that is run again after running out of memory counts each once.
                for reply in inputs["reply"].tolist():
                    tokens = len(self._replies[reply])
                    self._token_sums[name][reply] = means[0] * tokens, tokens
        return loss * inputs["weight"]

    @contextmanager
    def _loss_settings(self) -> Iterator[None]:
        """Only TRL's loss may see these. Elsewhere they make it build and run a reference and an engine of its own."""
        self.beta, self.use_vllm = self.session.grpo.kl_weight, self._sampler_log_probs is not None
        try:
            yield
        finally:
            self.beta, self.use_vllm = 0.0, False

    def _sample(
        self, prompts: list[list[int]], seeds: Sequence[Sequence[int]]
    ) -> tuple[list[list[int]], list[list[float]] | None]:
        """The replies and, where another copy of the model drew them, their log-probabilities there."""
        settings = self.session.grpo.max_completion_tokens, self.session.grpo.temperature
        if self.session.vllm:
            return self.session.vllm.sample(prompts, seeds, *settings)
        return self.session.sampler.sample(prompts, seeds, *settings), None

    def _gather_groups(self, rows: Sequence[TokenRow], own: list[RolloutReply]) -> list[RolloutGroup]:
        """The whole step, the same on every rank. A group can be split between two of them."""
        replies, size = list(chain.from_iterable(self.session.hardware.gather(own))), self.session.grpo.group_size
        questions = [Question.of(row, self.session) for row in rows]
        return [
            RolloutGroup(prompt=question.text, expected=question.expected, replies=replies[start : start + size])
            for question, start in zip(questions, range(0, len(replies), size), strict=True)
        ]

    def _report(self, step: int, groups: list[RolloutGroup]) -> None:
        try:
            reason = self._signal_check.observe(step, groups, self.progress)
        except UserError:
            self._rollout_log.record(step, groups, last=True)
            raise
        self._rollout_log.record(step, groups, last=reason is not None)
        if reason:
            self.end_early(reason)

    def _tokenize_prompts(self, prompts: list[list[int]]) -> tuple[list[list[int]], None, dict[str, Any]]:
        """The token file holds them as ids already."""
        return prompts, None, {}

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> tuple[list[list[int]], Any, None]:
        """`plan_step` has sampled them already."""
        return self._replies, self._sampler_log_probs, None

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Any, attention_mask: Any, logits_to_keep: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor, None]:
        """TRL's loss wants padded tensors. The model sees no padding."""
        log_probs = self.session.log_probs(model, _unpad(input_ids, attention_mask, logits_to_keep), self.temperature)
        scored = attention_mask[:, -logits_to_keep:].bool()
        # The entropies feed only TRL's metrics, which we do not report.
        zeros = log_probs.new_zeros(scored.shape)
        return zeros.masked_scatter(scored, log_probs), zeros, None


def _given_rewards(total: list[float | None], **kwargs: Any) -> list[float | None]:
    return total


def _unpad(tokens: torch.Tensor, mask: torch.Tensor, reply_columns: int) -> list[TokenSequence]:
    in_reply = np.arange(tokens.shape[1]) >= tokens.shape[1] - reply_columns
    rows = zip(tokens.cpu().numpy(), mask.bool().cpu().numpy(), strict=True)
    return [TokenSequence(row[real], in_reply[real]) for row, real in rows]


def _select(batch: dict[str, torch.Tensor], replies: list[int]) -> dict[str, torch.Tensor]:
    """A copy of some replies. The step's token count, which `dapo` divides by, stays whole."""
    return {name: value[replies] if value.ndim else value for name, value in batch.items()}
