"""What the training API must equal: PEFT and torch's AdamW, on one datum at a time, with whole logits."""

import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from transformers import AutoModelForCausalLM

from tuneyard.spec.interactive import Adapter, Datum, OptimStep

LLAMA_LAYERS = {
    "attention": ["q_proj", "k_proj", "v_proj", "o_proj"],
    "mlp": ["gate_proj", "up_proj", "down_proj"],
    "head": ["lm_head"],
}


class PlainLoop:
    def __init__(self, model_folder, start, target_modules=None):
        """`start` is an `Adapter`, or the folder of a saved one. Other families than Llama's need `target_modules`."""
        base = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
        with warnings.catch_warnings(action="ignore"):
            if isinstance(start, Adapter):
                names = target_modules or [name for group in start.groups for name in LLAMA_LAYERS[group]]
                torch.manual_seed(start.seed)
                self.model = get_peft_model(
                    base, LoraConfig(r=start.rank, lora_alpha=start.alpha, target_modules=names)
                )
            else:
                self.model = PeftModel.from_pretrained(base, start, is_trainable=True, torch_device="cpu")
        self.model.eval()
        self._trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.AdamW(self._trained)

    def forward(self, data, loss, settings=None, backward=True):
        """The summed loss, and each datum's log-probabilities. A datum is a `Datum`, or a dict like one."""
        total, found = 0.0, []
        for datum in map(Datum.model_validate, data):
            inputs = {name: torch.tensor(given.data).view(given.shape or [-1]) for name, given in datum.inputs.items()}
            targets = inputs["target_tokens"]
            every = self.model(input_ids=torch.tensor([datum.tokens])).logits[0].log_softmax(-1)
            log_probs = every.gather(1, targets.view(len(targets), -1)).view_as(targets)
            value = _losses(loss, log_probs, inputs, settings or {}).sum()
            if backward:
                value.backward()
            total += value.item()
            found.append(log_probs.detach().flatten().tolist())
        return total, found

    def step(self, settings):
        """`settings` is an `OptimStep`, or a dict like one. Returns the gradient's norm before clipping."""
        step = OptimStep.model_validate(settings)
        norm = torch.nn.utils.clip_grad_norm_(self._trained, step.max_grad_norm or torch.inf)
        self._optimizer.param_groups[0].update(
            lr=step.learning_rate, betas=(step.beta1, step.beta2), eps=step.eps, weight_decay=step.weight_decay
        )
        self._optimizer.step()
        self._optimizer.zero_grad()
        return norm.item()

    def weights(self):
        """By their names in adapter_model.safetensors."""
        weights = get_peft_model_state_dict(self.model, save_embedding_layers=False)
        return {name: weight.clone() for name, weight in weights.items() if ".lora_" in name}


def _losses(name, log_probs, inputs, settings):
    if name == "cross_entropy":
        return -log_probs * inputs["weights"]
    advantages, log_ratio = inputs["advantages"], log_probs - inputs["logprobs"]
    ratio = torch.exp(log_ratio)
    if name == "importance_sampling":
        return -ratio * advantages
    if name == "dro":
        return settings.get("beta", 0.05) / 2 * log_ratio**2 - log_probs * advantages
    low, high = {"ppo": (0.8, 1.2), "cispo": (0.0, 4.0)}[name]
    clipped = torch.clamp(ratio, settings.get("clip_low_threshold", low), settings.get("clip_high_threshold", high))
    if name == "ppo":
        return torch.max(-ratio * advantages, -clipped * advantages)
    return -clipped.detach() * log_probs * advantages
