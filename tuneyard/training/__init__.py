"""The trainer: a plain program that turns a work folder's task into events, checkpoints and an adapter."""

import logging

# transformers imports torchao, which warns of kernels and features that its optimizer does not use.
logging.getLogger("torchao").setLevel(logging.ERROR)
logging.getLogger("torch.utils._pytree").addFilter(lambda record: "register_constant()" not in record.getMessage())
# On a CPU with bf16, PEFT's import of bitsandbytes looks on the Hub for a kernel that training does not use.
for _name in ("bitsandbytes.backends.cpu.ops", "kernels._internals.hf_hub"):
    logging.getLogger(_name).setLevel(logging.ERROR)
