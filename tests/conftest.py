import gc
import multiprocessing
import os
import zlib
from fnmatch import fnmatch


os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# The trainers refuse several GPUs in one process.
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
# Each of a loader's workers would otherwise import all this by itself.
multiprocessing.set_forkserver_preload(["trl.trainer.grpo_trainer", "trl.trainer.rloo_trainer"])

# Each repeats a quicker test with another trainer, engine or installer. Only `make test-all` runs them.
REPEATS = [
    "*::test_a_run_resumes_exactly_from_every_step?rloo-[!t]*",
    "*::test_a_run_resumes_exactly_from_every_step?grpo-persistent workers?",
    "*::test_a_killed_run_resumes_from_the_checkpoint_before_and_says_so?after the weights-r*",
    "*::test_each_command_trains_on_a_file_as_on_a_folder?r*",
    "*::test_installs_from_git?uv?",
    "*::test_the_commands_end_with_upstreams_weights_with_the_switches_off",
    "*::test_training_gives_the_same_weights_with_evaluation_on_or_off?rloo-*",
    "*::test_the_loaders_workers_outlast_a_signal_to_all?*-r*",
    "*::test_on_two_processes_evaluation_is_repeatable_*",
    "*::test_the_command_on_two_processes_writes_what_one_does",
    "*test_engines.py::*?ddp?",
    "*test_engines.py::test_an_error_*",
    # The engines' test has these under ZeRO-3.
    *(
        f"*test_{name}.py::*processes*"
        for name in "dynamic_sampling exact_resume grouped_generation reward_sharing share_prompts_training".split()
    ),
]


def _is_repeat(item, others):
    """Of a test's many cases, each runs with one of GRPO and RLOO."""
    case = item.callspec.params if hasattr(item, "callspec") else {}
    if len(case) > 1 and case.get("kind") in ("grpo", "rloo"):
        other = ("grpo", "rloo")[case["kind"] == "grpo"]
        if (twin := item.nodeid.replace(item.name, item.name.replace(case["kind"], other, 1))) in others:
            return zlib.crc32(min(twin, item.nodeid).encode()) % 2 == (twin < item.nodeid)
    return False


def pytest_addoption(parser):
    parser.addoption("--without-repeats", action="store_true")


def pytest_collection_modifyitems(config, items):
    if config.option.without_repeats:
        kept = {item.nodeid: item for item in items if not any(fnmatch(item.nodeid, each) for each in REPEATS)}
        kept = {name: item for name, item in kept.items() if not _is_repeat(item, kept)}
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid not in kept])
        items[:] = kept.values()


def pytest_collection_finish():
    gc.freeze()  # every run of a trainer collects garbage, which would go through all that has been imported


def pytest_sessionfinish():
    gc.unfreeze()  # or extension modules report their objects as leaked
