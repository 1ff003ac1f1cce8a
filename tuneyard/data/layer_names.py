"""Which layers a name in `tuning.target_modules` stands for: those whose path ends in it, or a group."""

import re

ATTENTION, MLP, HEAD = GROUPS = ("attention", "mlp", "head")

ROUTER = re.compile(r".*\.(gate|router(\.layer)?)")
EXPERT = re.compile(r"\.experts\.\d+\.")

_IN_A_BLOCK = re.compile(r"(.*?)\.\d+(\..*)")
_OTHER_TOWER = re.compile(r"vision|visual|image|audio|speech|modal|projector")
# PEFT refuses a state-space layer's out_proj, whose weight a fused kernel reads directly.
_IN_NO_GROUP = re.compile(r".*\.(shared_expert_gate|(mixer|mamba)\.out_proj)")
# Whatever mixes tokens counts as attention: convolutions and recurrences too.
_MIXES_TOKENS = re.compile(r"att(n|ention)|\.(conv|mamba|ssm|temporal_block|mixer(?!.*\.(up|down)_proj$))\.", re.I)


def ends_in(path: str, name: str) -> bool:
    """As PEFT matches."""
    return f".{path}".endswith(f".{name}")


def group_of(path: str) -> str | None:
    """Of a linear layer other than the head. Routers, routed experts and image or audio towers are in none."""
    block = _IN_A_BLOCK.fullmatch(path)
    if not block or _OTHER_TOWER.search(block[1]):
        return None
    if ROUTER.fullmatch(path) or EXPERT.search(path) or _IN_NO_GROUP.fullmatch(path):
        return None
    return ATTENTION if _MIXES_TOKENS.search(block[2]) else MLP
