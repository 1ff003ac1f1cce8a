job:
  model: SmolLM2-135M-Instruct
  datasets:
    - path: examples/tickets.csv
      options:
        templates: {prompt: "Is this ticket for billing, shipping or technical? {text}"}
        columns: {completion: label}
trials: 8
search:
  training.learning_rate: {min: 2e-4, max: 4e-3, log: true}
  training.scheduler: [linear, cosine]
  tuning.rank: [8, 16, 32]
