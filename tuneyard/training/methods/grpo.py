"""GRPO: TRL's advantages and loss, on our replies and the primitive's log-probabilities."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOConfig, GRPOTrainer

from tuneyard.common.errors import UserError
from tuneyard.data.rendering.render import TokenSequence
from tuneyard.data.tokens import TokenRow
from tuneyard.spec.events import RolloutGroup
from tuneyard.training.loop.session import Session
from tuneyard.training.methods.base import BaseTrainer, StepWork, make_config
from tuneyard.training.rollouts.groups import draw_groups
from tuneyard.training.rollouts.judge_calls import count_calls
from tuneyard.training.rollouts.reporting import RolloutLog, has_signal
from tuneyard.training.rollouts.signal_check import SignalCheck

# A token's weight, where the trainer finds it likelier than vLLM did. As in TRL's `token_truncate`.
LARGEST_CORRECTION = 3.0
_BY_THE_STEPS_TOKENS = ("dapo", "cispo", "vespo")
# These were made for replies from another policy, so they get vLLM's log-probabilities, and correct for them.
_OFF_POLICY: dict[str, dict[str, Any]] = {
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence"},
    "luspo": {"loss_type": "luspo", "importance_sampling_level": "sequence"},
    # For this loss, it is the largest weight itself.
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
    "sapo": {"loss_type": "sapo"},
    "vespo": {"loss_type": "vespo"},
}
_FILLER = TokenSequence(np.array([0, 0]), np.array([False, True]))


class GrpoTrainer(BaseTrainer, GRPOTrainer):
    def __init__(self, session: Session) -> None:
        grpo, ranks = session.grpo, session.hardware.ranks
        replies = session.spec.training.batch_size * grpo.group_size
        if replies % ranks:
            raise UserError(
                f"A step's {replies} replies cannot be shared equally among {ranks} devices. "
                "Change training.batch_size or grpo.group_size."
            )
        self._replies_per_rank = replies // ranks
        super().__init__(session)
        self._rollout_log = RolloutLog(session.events, session.plan.total_steps)
        self._signal_check = SignalCheck(grpo, session.events, session.plan.total_steps)

    def trl_arguments(self) -> dict[str, Any]:
        grpo = self.session.grpo
        config = make_config(
            GRPOConfig,
            self.session,
            per_device_train_batch_size=self._replies_per_rank,
            num_generations=grpo.group_size,
            max_completion_length=grpo.max_completion_tokens,
            temperature=grpo.temperature,
            **_OFF_POLICY.get(grpo.loss, {"loss_type": grpo.loss}),
            # See `_kl_weight_shown`.
            beta=0.0,
            use_vllm=False,
            pad_to_multiple_of=None,
        )
        return {"args": config, "reward_funcs": _given_rewards}

    def plan_step(self, step: int, rows: Sequence[TokenRow]) -> StepWork:
        session, grpo = self.session, self.session.grpo
        drawn = draw_groups(session, step, rows)
        self._report(step, drawn.groups)
        rollouts, scored = drawn.rollouts, [drawn.groups[group].replies[place] for group, place in drawn.places]
        # To TRL, an episode is the tokens that were sampled. One that ended before its first has a stand-in.
        self._replies = [list(one.reply.token_ids) or session.renderer.stop_token_ids[:1] for one in rollouts]
        sequences = [one.sequence if one.reply.token_ids else _FILLER for one in rollouts]
        batch = self._generate_and_score_completions([{"prompt": [0], "total": reply.reward} for reply in scored])
        # The mean of equal rewards can be off by a rounding error, which TRL would scale up into an advantage.
        signals = [has_signal(group) for group in drawn.groups]
        batch["advantages"] *= batch["advantages"].new_tensor([signals[group] for group, _ in drawn.places])
        trained = [bool(one.reply.token_ids) and (grpo.train_cut_off or not one.reply.cut_off) for one in rollouts]
        if untrained := sum(
            session.hardware.gather(sum(len(one) for one, kept in zip(self._replies, trained, strict=True) if not kept))
        ):
            batch["num_items_in_batch"] = batch["num_items_in_batch"] - untrained
        if any(one.log_probs for one in rollouts) and all(
            len(one.log_probs) == len(one.reply.token_ids) for one in rollouts
        ):
            padded = pad_sequence([torch.tensor(one.log_probs or [0.0]) for one in rollouts], batch_first=True)
            batch["sampling_per_token_logps"] = session.hardware.upload(padded.numpy())
        if grpo.kl_weight:
            reference = session.reference.log_probs(sequences, grpo.temperature)
            batch["ref_per_token_logps"] = pad_sequence(reference, batch_first=True)
        # Without a KL term, a reply without advantage adds nothing to the loss or its gradient.
        counts = (batch["advantages"].ne(0) | bool(grpo.kl_weight)).tolist()
        useful = [index for index in range(len(rollouts)) if trained[index] and counts[index]]
        self._batch = batch

        def one_pass(members: list[int]) -> dict[str, Any]:
            replies = [useful[index] for index in members]
            # The others divide by the pass's replies, where we want the step's.
            weight = 1 if grpo.loss in _BY_THE_STEPS_TOKENS else len(members) / len(rollouts)
            return {"replies": replies, "sequences": [sequences[reply] for reply in replies], "weight": weight}

        self._reply_sums: dict[str, torch.Tensor] = {}
        self._trained_tokens = sum(len(self._replies[reply]) for reply in useful)
        self._step_metrics = drawn.metrics
        return StepWork(
            sequences=[sequences[index] for index in useful],
            inputs_of=one_pass,
            filler={"replies": [0], "sequences": [_FILLER], "weight": 0},
            tokens=sum(session.hardware.gather(sum(map(len, sequences)))),
            samples=len(rows) * grpo.group_size,
            metrics=self._step_metrics,
        )

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> torch.Tensor:
        loss = super().training_step(model, inputs, num_items_in_batch)
        own = {name: (sums.sum().item(), self._trained_tokens) for name, sums in self._reply_sums.items()}
        by_rank = self.session.hardware.gather(own)
        for name in set().union(*by_rank):
            total, tokens = map(sum, zip(*(sums[name] for sums in by_rank if name in sums), strict=True))
            self._step_metrics[name] = total / tokens
        return loss

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        """Nothing in here waits for the device, which is still busy with the pass before."""
        replies = self.session.hardware.upload(np.array(inputs["replies"]))
        # The step's token count, which `dapo` divides by, stays whole.
        batch = {name: value.index_select(0, replies) if value.ndim else value for name, value in self._batch.items()}
        self._log_probs = self._padded_log_probs(model, inputs["sequences"], batch["completion_ids"].shape[1])

        found, by_token = self._log_probs.detach(), {}
        if "ref_per_token_logps" in batch:
            change = batch["ref_per_token_logps"] - found
            by_token["kl"] = change.exp() - change - 1
        if "sampling_per_token_logps" in batch:
            gap = found - batch["sampling_per_token_logps"]
            by_token["sampler_gap"] = gap.abs()
            if self.session.grpo.loss in _OFF_POLICY:
                batch["old_per_token_logps"] = batch["sampling_per_token_logps"]
            else:
                # Here, since TRL's own correction comes with metrics that wait for the device.
                batch["advantages"] = batch["advantages"][:, None] * gap.exp().clamp(max=LARGEST_CORRECTION)
        for name, values in by_token.items() if inputs["weight"] else ():
            # By reply, so that a step that is run again after running out of memory counts each once.
            sums = self._reply_sums.setdefault(name, found.new_zeros(self._replies_per_rank))
            sums.index_copy_(0, replies, values.sum(dim=1))

        with self.local_metrics(), self._kl_weight_shown():
            loss = super().compute_loss(model, batch)
        del self._log_probs
        return loss * inputs["weight"]

    def _padded_log_probs(self, model: Any, sequences: list[TokenSequence], width: int) -> torch.Tensor:
        """TRL's loss wants a row for each reply. The model sees no padding."""
        log_probs = self.session.log_probs(model, sequences, self.temperature)
        lengths = np.array([sequence.trained.sum() for sequence in sequences])
        places = self.session.hardware.upload(np.flatnonzero(np.arange(width) < lengths[:, None]))
        return log_probs.new_zeros(len(sequences) * width).index_copy(0, places, log_probs).view(-1, width)

    @contextmanager
    def _kl_weight_shown(self) -> Iterator[None]:
        """Sets TRL's `beta` during its loss alone. At any other time TRL would build and run its own reference."""
        self.beta = self.session.grpo.kl_weight
        try:
            yield
        finally:
            self.beta = 0.0

    def _report(self, step: int, groups: list[RolloutGroup]) -> None:
        try:
            reason = self._signal_check.observe(step, groups, self.progress)
        except UserError:
            self._rollout_log.record(step, groups, last=True)
            raise
        if (spent := count_calls(self.session)) and step < self.session.plan.total_steps:
            reason = reason or spent
        self._rollout_log.record(step, groups, last=reason is not None)
        if reason:
            self.end_early(reason)

    def _tokenize_prompts(self, prompts: list[list[int]]) -> tuple[list[list[int]], None, dict[str, Any]]:
        """They only stand in, since TRL's loss reads no prompt."""
        return prompts, None, {}

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> tuple[list[list[int]], None, None]:
        """`plan_step` has sampled them already."""
        return self._replies, None, None

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor, None]:
        """`compute_loss` has them already. The entropies feed only TRL's metrics."""
        return self._log_probs, torch.zeros_like(self._log_probs), None


def _given_rewards(total: list[float | None], **kwargs: Any) -> list[float | None]:
    return total
