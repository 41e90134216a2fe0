"""What a run is trained on."""

import torch


def has_bfloat16_units(device: torch.device) -> bool:
    """Without them bfloat16 is emulated, and slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(map(features.get, ["avx512_bf16", "amx_bf16", "bf16"]))


def describe(device: torch.device, autocast: bool) -> str:
    threads = torch.get_num_threads()
    name = f"CPU, {threads} thread{'s' * (threads > 1)}"
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    return name + ", bfloat16 autocast" * autocast + f", torch {torch.__version__}"
