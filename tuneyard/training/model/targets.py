"""The layers of a loaded model that an adapter is put on."""

from collections.abc import Collection
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from tuneyard.common.errors import UserError
from tuneyard.common.schema import suggest
from tuneyard.data.model.layer_names import ATTENTION, GROUPS, HEAD, MLP, ends_in, group_of, is_idle, takes_adapter
from tuneyard.data.model.layers import USUAL_TARGETS
from tuneyard.training.model.towers import text_only_names

Layers = dict[str, Any]
"""By their paths, in the model's own order."""


class Targets:
    def __init__(self, model: Any) -> None:
        self._head = model.get_output_embeddings()
        self.text_only_names = text_only_names(model)
        self._usual_names = USUAL_TARGETS.get(model.config.model_type, [])
        self.layers: Layers = {
            path: module for path, module in model.named_modules() if isinstance(module, torch.nn.Linear | Conv1D)
        }

        self._below_head = [
            path for path, layer in self.layers.items() if layer is not self._head and takes_adapter(path)
        ]

    def select(self, names: Collection[str] | str) -> Layers:
        """`names` has the form of `tuning.target_modules`."""
        if isinstance(names, str):
            meant = [ATTENTION, MLP] if names == "all" else self._usual_names
            return self._in_order({path for name in meant for path in self._named(name)})
        # PEFT objects only when no name matches, so one misspelt name among several would silently go untrained.
        for name in names:
            if name not in GROUPS and not self._named(name):
                known = sorted({path.rpartition(".")[2] for path in self._below_head})
                raise UserError(
                    f"tuning.target_modules names '{name}', which is not a layer of this model that can take an "
                    f"adapter. {suggest(name, [*known, *GROUPS])}",
                    code="unknown_target_module",
                )
        chosen = {path for name in names for path in self._named(name)}
        if not chosen:
            raise UserError(
                f"This model has no {' or '.join(names)} layer that can take an adapter (a mixture's routed experts "
                "take none). Train its attention layers too.",
                code="unknown_target_module",
            )
        return self._in_order(chosen)

    def continuing(self, names: Collection[str] | str, stored: Collection[str], *, with_tower: bool = False) -> Layers:
        """For an adapter that is on the `stored` layers. In release 0.1.0, names took in towers and routers too."""
        ends = self._usual_names if names == "auto" else names
        more = {
            path
            for path in stored
            if path in self.layers
            and self.layers[path] is not self._head
            and (names == "all" or any(ends_in(path, end) for end in ends))
        }
        return self._in_order(
            self.select(names).keys() | more | set(filter(is_idle, self.layers if with_tower else ()))
        )

    def names_for(self, paths: Collection[str]) -> list[str]:
        """Few names that select exactly these layers: whole groups first, then the shortest ends of paths."""
        wanted, names = set(paths), []
        missing = set(paths)
        ends = [path.split(".", cut)[-1] for path in paths for cut in range(path.count(".") + 1)]
        for name in dict.fromkeys([*GROUPS, *sorted(ends, key=lambda end: end.count("."))]):
            if missing and (named := self._named(name)) & missing and named <= wanted:
                names.append(name)
                missing -= named
        return names

    def _named(self, name: str) -> set[str]:
        if name == HEAD:
            return {path for path, layer in self.layers.items() if layer is self._head}
        return {
            path for path in self._below_head if (group_of(path) == name if name in GROUPS else ends_in(path, name))
        }

    def _in_order(self, paths: Collection[str]) -> Layers:
        return {path: layer for path, layer in self.layers.items() if path in paths}


def sizes_of(layer: Any) -> tuple[int, int]:
    """The sizes of a layer's input and output."""
    return (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)


def is_transposed(layers: Layers) -> bool:
    """PEFT's `fan_in_fan_out`."""
    return any(isinstance(layer, Conv1D) for layer in layers.values())
