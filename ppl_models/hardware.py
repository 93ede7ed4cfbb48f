"""The choice of a device, and of a precision that it computes in natively."""

import torch

from ppl_models.errors import InputError
from ppl_models.processes import own_gpu


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """`auto` is CUDA if there is one, then MPS, then the CPU. Each process has its own GPU."""
    if own_gpu() and str(name) in ("auto", "cuda") and torch.cuda.is_available():
        name = f"cuda:{own_gpu()}"
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present += ["mps:0"] if torch.backends.mps.is_available() else []
    present += ["cpu"]
    if name == "auto":
        return torch.device(present[0])
    if str(name) not in present and f"{name}:0" not in present:
        raise InputError(f'There is no device "{name}" here. Use one of: {", ".join(present)}.')
    return torch.device(name)


def float_type() -> torch.dtype:
    """That of weights and densities: float32, unless the user has made float64 torch's default."""
    return torch.promote_types(torch.get_default_dtype(), torch.float32)


def pick_precision(name: str, device: torch.device) -> torch.dtype:
    """`auto` is bfloat16 where that is native, or else float16 on a GPU with tensor cores.

    Emulated, either is slower than float32.
    """
    if name != "auto":
        return getattr(torch, name)
    if float_type() == torch.float64:
        return torch.float32  # which means no mixed precision
    native = False
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        if not native and torch.cuda.get_device_capability(device)[0] >= 7:  # a V100 or a T4
            return torch.float16
    elif device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        native = bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return torch.bfloat16 if native else torch.float32
