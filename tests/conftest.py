import gc
import os
from fnmatch import fnmatch


os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# The trainers refuse several GPUs in one process.
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")

# Each repeats a quicker test with another trainer, engine or installer. Only `make test-all` runs them.
REPEATS = [
    "*::test_a_run_resumes_exactly_from_every_step?rloo-[!t]*",
    "*::test_a_run_resumes_exactly_from_every_step?grpo-persistent workers?",
    "*::test_a_killed_run_resumes_from_the_checkpoint_before_and_says_so?after the weights-r*",
    "*::test_each_command_trains_on_a_file_as_on_a_folder?r*",
    "*::test_installs_from_git?uv?",
    "*::test_the_commands_end_with_upstreams_weights_with_the_switches_off",
    "*::test_training_gives_the_same_weights_with_evaluation_on_or_off?rloo-*",
    "*test_engines.py::*?ddp?",
]


def pytest_addoption(parser):
    parser.addoption("--without-repeats", action="store_true")


def pytest_collection_modifyitems(config, items):
    if config.option.without_repeats:
        repeats = [item for item in items if any(fnmatch(item.nodeid, pattern) for pattern in REPEATS)]
        config.hook.pytest_deselected(items=repeats)
        items[:] = [item for item in items if item not in repeats]


def pytest_collection_finish():
    gc.freeze()  # every run of a trainer collects garbage, which would go through all that has been imported
