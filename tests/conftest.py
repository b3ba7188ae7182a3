import os


os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# The trainers refuse several GPUs in one process.
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
