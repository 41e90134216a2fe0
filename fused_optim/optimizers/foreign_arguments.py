"""The arguments of apex, DeepSpeed, bitsandbytes and torchao, and how we say the same."""

from collections.abc import Mapping

_DECAY = "use AdamW for True, and Adam for False"
_STATE = 'use state_dtype="int8", "bfloat16" or "float32"'
_BLOCKS = 'leave it out: state_dtype="int8" chooses its blocks, and keeps small tensors in 16 bits'

OUR_WAY = {
    "adam_w_mode": _DECAY,
    "adamw_mode": _DECAY,
    "set_grad_none": "use zero_grad(set_to_none=), which is True by default",
    "optim_bits": _STATE,
    "fp32_optimizer_states": _STATE,
    "exp_avg_dtype": _STATE,
    "exp_avg_sq_dtype": _STATE,
    "block_size": _BLOCKS,
    "block_wise": _BLOCKS,
    "min_8bit_size": _BLOCKS,
    "bf16_stochastic_round": "use stochastic_rounding=, which is True by default",
    "store_param_remainders": "use master_weights=True",
    "percentile_clipping": "use max_grad_norm=, which clips to a fixed norm",
    "is_paged": 'state is never paged; use state_dtype="int8" or CPU offload to save GPU memory',
}


def refuse(options: Mapping[str, object], caller: str) -> None:
    for name in sorted(options.keys() & OUR_WAY.keys()):
        raise TypeError(f"{caller} has no argument {name!r}: {OUR_WAY[name]}")
