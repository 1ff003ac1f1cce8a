model: HuggingFaceTB/SmolVLM-256M-Instruct
method: sft
datasets:
  - path: gauges.zip
training: {epochs: 2}
evaluation: {fraction: 0.2}
