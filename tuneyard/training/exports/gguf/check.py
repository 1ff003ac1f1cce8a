"""Running a GGUF file in llama.cpp: it must prompt, predict and stop as the model did in training."""

import torch

from tuneyard.common.errors import TuneyardError
from tuneyard.data.rendering.chat_template import Messages, Options, Tools
from tuneyard.data.rendering.findings import UnusableRowError
from tuneyard.data.rendering.render import Renderer
from tuneyard.training.exports.check import CHAT
from tuneyard.training.exports.gguf.llama_cpp import LlamaCppError, Server
from tuneyard.training.exports.gguf.vocabulary import SAMPLE

# The f16 file's outputs differ from its sources' by a tenth of this at most. A wrong setting or layout gives far more.
MOST_IN_F16 = 0.05
_POSITIONS, _CANDIDATES = 12, 64

_CHATS = [CHAT[:1], CHAT, [{"role": "system", "content": "Be brief."}, {"role": "user", "content": SAMPLE}]]
_PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "A name"}},
    "required": ["city"],
}
_TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Today's", "parameters": _PARAMETERS}}]


def require_same_chat(server: Server, renderer: Renderer, options: Options) -> None:
    if not all(_prompts_alike(server, renderer, options, chat) for chat in _CHATS):
        raise differs("llama.cpp does not write the prompt that training did")
    prompt = renderer.prompt(CHAT[:1], None, options)
    for token in renderer.stop_token_ids:
        (reply,) = server.complete([prompt], 2, logit_bias=[[token, 1000]])
        if reply["stop_type"] != "eos":
            raise differs(f"llama.cpp would not stop at {renderer.tokenizer.decode([token])}")


def shows_tools_alike(server: Server, renderer: Renderer, options: Options) -> bool:
    try:
        return _prompts_alike(server, renderer, options, CHAT[:1], _TOOLS)
    except LlamaCppError:
        return False


def _prompts_alike(server: Server, renderer: Renderer, options: Options, chat: Messages, tools: Tools = None) -> bool:
    try:
        trained = renderer.prompt(chat, tools, options)
    except UnusableRowError:
        return True
    return server.chat_prompt(chat, tools) == trained


def difference(server: Server, tokens: list[int], expected: torch.Tensor) -> float:
    """As `distance`, over what llama.cpp tells: its likeliest tokens, after one prefix at a time."""
    places = range(len(tokens) - 1, -1, -max(1, len(tokens) // _POSITIONS))
    # Forced to a whole character, since llama.cpp leaves out the candidates of a token that is a part of one.
    replies = server.complete([tokens[: place + 1] for place in places], 1, n_probs=_CANDIDATES, grammar='root ::= "a"')
    ours, theirs = [], []
    for place, reply in zip(places, replies, strict=True):
        found = reply["completion_probabilities"][0]["top_logprobs"]
        if any(one["logprob"] is None for one in found):
            raise differs("its outputs in llama.cpp are not numbers")
        ours.append(expected[place, [one["id"] for one in found]])
        theirs.append(torch.tensor([one["logprob"] for one in found]))
    # By the file's likelihoods, since the model's would miss a file that is sure of tokens which it would never write.
    weights = torch.stack(theirs).softmax(-1)
    return (weights * (torch.stack(ours) - torch.stack(theirs)).abs()).sum(-1).mean().item()


def differs(reason: str) -> TuneyardError:
    return TuneyardError(
        f"The GGUF file failed its check and was discarded: {reason}. If the worker's llama.cpp is older than this "
        "model, update it. Otherwise export the model merged, and report this.",
        code="export_mismatch",
    )
