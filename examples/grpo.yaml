# Teaches a small model to answer a question about a three-line story with the one right word.
# From the repository's root: trl grpo --config examples/grpo.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: examples/data
reward_funcs:
  - examples.rewards.bare_answer
output_dir: outputs/grpo-example

num_generations: 8
per_device_train_batch_size: 32
max_completion_length: 12
learning_rate: 6.0e-5
lr_scheduler_type: constant
max_steps: 30
logging_steps: 5

# fp32 runs on any CPU or GPU, and the model is small enough to keep its activations.
bf16: false
activation_checkpointing: false
save_strategy: "no"
report_to: none
