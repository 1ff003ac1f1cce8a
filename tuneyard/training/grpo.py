"""GRPO: TRL's advantages and loss, on our sampler's replies and the primitive's log-probabilities."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from trl import GRPOConfig, GRPOTrainer

from tuneyard.data.render import TokenSequence
from tuneyard.data.tokens import TokenRow
from tuneyard.spec.errors import UserError
from tuneyard.training.session import Session
from tuneyard.training.signal_check import SignalCheck, rollout_metrics
from tuneyard.training.sizing import release_memory
from tuneyard.training.stepwise import Stepwise, StepWork, make_config

# Keeps these draws apart from other uses of the job's seed.
SAMPLING_STREAM = 3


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
            loss_type="dapo",
            beta=0.0,
            pad_to_multiple_of=None,
        )
        super().__init__(session, config, reward_funcs=self._reward)
        self.eos_token_ids = session.renderer.stop_token_ids
        self._signal_check = SignalCheck(session)

    def plan_step(self, step: int, rows: Sequence[TokenRow]) -> StepWork:
        session, group_size = self.session, self.session.grpo.group_size
        # Each rank takes a run of the step's replies, which is the order in which TRL gathers their rewards.
        first = session.hardware.rank * self._replies_per_rank
        places = [divmod(reply, group_size) for reply in range(first, first + self._replies_per_rank)]
        self._seeds = [(session.spec.training.seed, SAMPLING_STREAM, step, *place) for place in places]
        batch = self._generate_and_score_completions(
            [{"prompt": rows[group].sequences[0].tokens.tolist(), "row": rows[group].row} for group, _ in places]
        )

        sequences = _unpad(
            torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1),
            torch.cat([batch["prompt_mask"], batch["completion_mask"]], dim=1),
            batch["completion_ids"].shape[1],
        )
        # With beta 0, a reply without advantage adds nothing to the loss or its gradient.
        useful = batch["advantages"].nonzero()[:, 0].tolist()
        filler = _select(batch, [0])
        filler["advantages"].zero_()
        filler["prompt_mask"][:, :-1] = filler["completion_mask"][:, 1:] = 0

        metrics = rollout_metrics(self._step_rewards.view(-1, group_size).cpu().numpy())
        metrics["reply_tokens"] = self._metrics["train"]["completions/mean_length"][-1]
        metrics["cut_off_share"] = self._metrics["train"]["completions/clipped_ratio"][-1]
        self._signal_check.observe(step, metrics)
        return StepWork(
            sequences=[sequences[index] for index in useful],
            inputs_of=lambda group: _select(batch, [useful[index] for index in group]),
            filler=filler,
            tokens=sum(session.hardware.gather(sum(map(len, sequences)))),
            samples=len(rows) * group_size,
            metrics=metrics,
        )

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        with self.local_metrics():
            return super().compute_loss(model, inputs)

    def _tokenize_prompts(self, prompts: list[list[int]]) -> tuple[list[list[int]], None, dict[str, Any]]:
        """The token file holds them as ids already."""
        return prompts, None, {}

    def _generate_single_turn(self, prompt_ids: Any, *args: Any, **kwargs: Any) -> tuple[list[list[int]], None, None]:
        grpo = self.session.grpo
        while True:
            sampler = self.session.sampler
            try:
                return sampler.sample(prompt_ids, self._seeds, grpo.max_completion_tokens, grpo.temperature), None, None
            except torch.OutOfMemoryError:
                if (fewer := min(sampler.batch_size, len(prompt_ids)) // 2) == 0:
                    raise
            # Each reply follows from its own seed, so the same ones come out.
            release_memory(self.session.hardware)
            self.session.model.train()
            self.session = replace(self.session, sampler=replace(sampler, batch_size=fewer))
            self.session.events.warning(f"Sampling ran out of memory, and now takes {fewer} replies at a time.")

    def _reward(self, completions: list[str], row: list[dict[str, Any]], **kwargs: Any) -> list[float | None]:
        return self.session.rewards(row, completions)

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        self._step_rewards: torch.Tensor = super()._calculate_rewards(*args, **kwargs)
        return self._step_rewards

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Any, attention_mask: Any, logits_to_keep: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor, None]:
        """TRL's loss wants padded tensors. The model sees no padding."""
        log_probs = self.session.log_probs(model, _unpad(input_ids, attention_mask, logits_to_keep), self.temperature)
        scored = attention_mask[:, -logits_to_keep:].bool()
        # The entropies feed only TRL's metrics, which we do not report.
        zeros = log_probs.new_zeros(scored.shape)
        return zeros.masked_scatter(scored, log_probs), zeros, None


def _unpad(tokens: torch.Tensor, mask: torch.Tensor, reply_columns: int) -> list[TokenSequence]:
    in_reply = np.arange(tokens.shape[1]) >= tokens.shape[1] - reply_columns
    rows = zip(tokens.cpu().numpy(), mask.bool().cpu().numpy(), strict=True)
    return [TokenSequence(row[real], in_reply[real]) for row, real in rows]


def _select(batch: dict[str, torch.Tensor], replies: list[int]) -> dict[str, torch.Tensor]:
    """A copy of some replies. The step's token count, which the loss is divided by, stays whole."""
    return {name: value[replies] if value.ndim else value for name, value in batch.items()}
