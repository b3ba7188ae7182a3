# The task of grpo.yaml with a LoRA adapter, for `trl eval` and `trl grpo` alike: see docs/did-it-get-better.md.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: examples/data
output_dir: outputs/adapter

# Training follows bare_answer, which also pays for brevity. right_word is only measured.
reward_funcs:
  - examples.rewards.bare_answer
  - examples.rewards.right_word
reward_weights: [1, 0]

num_generations: 8
max_completion_length: 12
per_device_eval_batch_size: 32

use_peft: true
lora_target_modules: all-linear
per_device_train_batch_size: 32
learning_rate: 1.0e-3
lr_scheduler_type: constant
max_steps: 20
logging_steps: 5

bf16: false
activation_checkpointing: false
save_strategy: "no"
report_to: none
