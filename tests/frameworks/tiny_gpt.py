"""A Trainer for a tiny random GPT-2."""

import torch
import transformers

STEPS = 6
TOKENS = torch.randint(16, (40, 8), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]


def new_model(dtype=torch.float32):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_layer=1, n_head=2, n_embd=32, n_positions=8, vocab_size=16, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).to(dtype)


def with_lora(model):
    import peft

    config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


def arguments(folder, kind=transformers.TrainingArguments, **settings):
    """Every setting of the optimizer is away from its default."""
    defaults = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "learning_rate": 1e-2,
        "adam_beta1": 0.8,
        "adam_beta2": 0.9,
        "adam_epsilon": 1e-4,
        "weight_decay": 0.3,
        "max_grad_norm": 0.5,
        "warmup_steps": 2,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    return kind(str(folder), **defaults | settings)


def new_trainer(folder, model=None, kind=transformers.Trainer, **settings):
    model = new_model() if model is None else model
    return kind(model, arguments(folder, **settings), train_dataset=ROWS, eval_dataset=ROWS[:8])


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def weights(model):
    """Copies, and whole ones if they are sharded."""
    return {
        name: value.full_tensor() if hasattr(value, "full_tensor") else value.clone()
        for name, value in model.state_dict().items()
    }


def assert_same(got, want, tolerance=0):
    torch.testing.assert_close(got, want, rtol=0, atol=tolerance)
