# Trains a reward model that prefers a one-word answer to a sentence.
# From the repository's root: trl reward --config examples/reward.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: examples/pairs
output_dir: outputs/reward-example

per_device_train_batch_size: 8
num_train_epochs: 1
learning_rate: 5.0e-5
logging_steps: 2

# fp32 runs on any CPU or GPU, and the model is small enough to keep its activations.
bf16: false
activation_checkpointing: false
save_strategy: "no"
report_to: none
