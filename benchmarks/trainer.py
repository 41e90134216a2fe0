"""`python -m benchmarks.trainer CASE` fine-tunes distilgpt2 with Trainer, with and without attach.

Each run has a process of its own, so that its peak memory is its own. The contenders take turns.
"""

import argparse
import importlib.util
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections import defaultdict

import torch
from tabulate import tabulate
from transformers import GPT2LMHeadModel, PrinterCallback, Trainer, TrainingArguments

from benchmarks.contenders import DEFAULT, OURS
from benchmarks.report import duration
from fused_optim.integrations.transformers import attach

MODEL = "distilbert/distilgpt2"
BNB = "bitsandbytes 8-bit"
FLOOR = "no norm and no step"  # what is left is Trainer's own work
WARM_UP_STEPS = 2
CASES = {
    "float32": (torch.float32, {}),
    "bfloat16": (torch.bfloat16, {"master_weights": True, "state_dtype": "int8"}),
    "lora": (torch.float32, {}),
}


def new_trainer(contender, folder, flags):
    dtype, options = CASES[flags.case]
    model = GPT2LMHeadModel.from_pretrained(MODEL, dtype=dtype)
    if flags.case == "lora":
        import peft

        config = peft.LoraConfig(r=16, target_modules="all-linear", fan_in_fan_out=True)
        model = peft.get_peft_model(model, config)
    arguments = TrainingArguments(
        folder,
        max_steps=WARM_UP_STEPS + flags.steps + 1,
        per_device_train_batch_size=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        remove_unused_columns=False,
        use_cpu=flags.device == "cpu",
        **({"optim": "adamw_bnb_8bit"} if contender == BNB else {}),
    )
    tokens = torch.randint(model.config.vocab_size, (arguments.max_steps, flags.tokens))
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = Trainer(model, arguments, train_dataset=rows)
    trainer.remove_callback(PrinterCallback)
    if contender in (OURS, FLOOR):
        attach(trainer, **options)
    if contender == FLOOR:
        trainer.create_optimizer()._update = lambda: None
    return trainer


def measure(contender, flags):
    """The seconds from each backward pass to the next forward pass, of each step, and the bytes."""
    forwards, backwards = [], []

    def note(times):
        torch.get_device_module(flags.device).synchronize()
        times.append(time.process_time() if flags.cpu_time else time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        trainer = new_trainer(contender, folder, flags)
        backward = trainer.accelerator.backward
        trainer.accelerator.backward = lambda loss: (backward(loss), note(backwards))
        trainer.model.register_forward_pre_hook(lambda *_: note(forwards))
        trainer.train()
    steps = range(WARM_UP_STEPS, len(forwards) - 1)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (
        [forwards[step + 1] - backwards[step] for step in steps],
        [forwards[step + 1] - forwards[step] for step in steps],
        [resident if flags.device == "cpu" else torch.cuda.max_memory_allocated()],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--tokens", type=int, default=32, help="in a batch")
    parser.add_argument("--steps", type=int, default=6, help="timed steps of each run")
    parser.add_argument("--rounds", type=int, default=2, help="runs of each contender")
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy machine: one thread, and its CPU time"
    )
    flags = parser.parse_args()
    if flags.cpu_time:
        torch.set_num_threads(1)

    names = [OURS, DEFAULT] + [BNB] * bool(importlib.util.find_spec("bitsandbytes")) + [FLOOR]
    samples = defaultdict(lambda: ([], [], []))
    for name in names * flags.rounds:
        with multiprocessing.get_context("fork").Pool(1) as process:
            for kept, new in zip(samples[name], process.apply(measure, (name, flags)), strict=True):
                kept += new
    medians = {name: [*map(statistics.median, samples[name])] for name in names}
    their_gap, their_step, _ = medians[DEFAULT]
    rows = [
        {
            "Optimizer": name,
            "Backward to forward": f"{duration(gap)} ({their_gap / gap:.2f}x)",
            "Whole step": f"{duration(step)} ({their_step / step:.2f}x)",
            "Peak memory": f"{peak / 2**20:,.0f} MiB",
        }
        for name, (gap, step, peak) in medians.items()
    ]
    print(tabulate(rows, headers="keys", tablefmt="github"))


if __name__ == "__main__":
    main()
