"""`python -m tuneyard.training.device_list PLUGIN`: torch's accelerators as JSON, for a worker, which has no torch."""

import importlib
import json
import sys


def main() -> None:
    importlib.import_module(sys.argv[1])
    import torch

    found = []
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        for index in range(torch.accelerator.device_count()):
            facts = torch.get_device_module(accelerator).get_device_properties(index)
            found.append({"index": index, "product": facts.name, "memory_gib": facts.total_memory / 2**30})
    # On a line of its own, after whatever the plugin has printed.
    print(f"\n{json.dumps(found)}")


if __name__ == "__main__":
    main()
