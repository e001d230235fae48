"""torch's global switches that choose kernels: one table for the recorder to save and a replay to set."""

import ctypes
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch

_BOOLEANS = (False, True)
_PRECISIONS = ("none", "ieee", "tf32", "bf16")


class Switch(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]
    values: tuple[Any, ...] = _BOOLEANS


def _attribute(owner: Any, name: str, values: tuple[Any, ...] = _BOOLEANS) -> Switch:
    return Switch(lambda: getattr(owner, name), lambda value: setattr(owner, name, value), values)


def _tf32(owner: Any, write: Callable[[bool], object]) -> Switch:
    """Read through `fp32_precision`: once that has been set, reading `allow_tf32` can raise."""
    return Switch(lambda: owner.fp32_precision == "tf32", write)


def _set_matmul_tf32(allowed: bool) -> None:
    """Through the older setting, which keeps `fp32_precision` in step. The reverse does not hold."""
    if allowed and torch.backends.mkldnn.matmul.fp32_precision == "bf16":  # type: ignore[attr-defined]
        torch.set_float32_matmul_precision("medium")
    else:
        torch.backends.cuda.matmul.allow_tf32 = allowed


def _set_cpu_matmul_precision(precision: str) -> None:
    """`get_float32_matmul_precision` raises unless this and the setting for CUDA fit one of its answers."""
    torch.backends.mkldnn.matmul.fp32_precision = precision  # type: ignore[attr-defined]
    _set_matmul_tf32(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _set_determinism(**change: bool) -> None:
    now = {
        "mode": torch.are_deterministic_algorithms_enabled(),
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
    }
    torch.use_deterministic_algorithms(**now | change)


def _set_flush_denormal(on: bool) -> None:
    """Each thread has this flag, and torch sets only the caller's. OpenMP's workers get a copy of it here."""
    torch.set_flush_denormal(on)
    libraries = ctypes.CDLL(None) if sys.platform == "linux" else None
    if libraries and hasattr(libraries, "GOMP_parallel"):
        environment = ctypes.create_string_buffer(256)  # More than any fenv_t takes.
        libraries.fegetenv(environment)
        libraries.GOMP_parallel(libraries.fesetenv, environment, torch.get_num_threads(), 0)


def _nnpack_is_enabled() -> bool:
    """It has no public getter, but its setter returns the old value."""
    nnpack: Any = torch.backends.nnpack
    [enabled] = nnpack.set_flags(True)
    nnpack.set_flags(enabled)
    return enabled


def _library(prefer: Callable[..., Any], *names: str) -> Switch:
    return Switch(lambda: prefer().name.lower(), prefer, ("default", *names))


@cache
def _switches() -> dict[str, Switch]:
    """Every switch, by its key in a recording. One whose setter changes another comes first."""
    backends: Any = torch.backends
    cuda, cudnn, mkldnn = backends.cuda, backends.cudnn, backends.mkldnn
    return {
        "default_dtype": Switch(
            lambda: str(torch.get_default_dtype()).removeprefix("torch."),
            lambda name: torch.set_default_dtype(getattr(torch, name)),
            ("float32", "float64", "float16", "bfloat16"),
        ),
        "flush_denormal": Switch(lambda: sys.float_info.min / 2 == 0, _set_flush_denormal),
        "deterministic": Switch(
            torch.are_deterministic_algorithms_enabled, lambda on: _set_determinism(mode=on)
        ),
        "deterministic_warn_only": Switch(
            torch.is_deterministic_algorithms_warn_only_enabled, lambda on: _set_determinism(warn_only=on)
        ),
        "fill_uninitialized_memory": _attribute(torch.utils.deterministic, "fill_uninitialized_memory"),
        "mkldnn_matmul": Switch(lambda: mkldnn.matmul.fp32_precision, _set_cpu_matmul_precision, _PRECISIONS),
        "tf32": _tf32(cuda.matmul, _set_matmul_tf32),
        "fp16_reduction": _attribute(cuda.matmul, "allow_fp16_reduced_precision_reduction"),
        "bf16_reduction": _attribute(cuda.matmul, "allow_bf16_reduced_precision_reduction"),
        "fp16_accumulation": _attribute(cuda.matmul, "allow_fp16_accumulation"),
        "blas": _library(cuda.preferred_blas_library, "cublas", "cublaslt"),
        "linalg": _library(cuda.preferred_linalg_library, "cusolver"),
        "flash_attention": Switch(cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
        "efficient_attention": Switch(cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
        "cudnn_attention": Switch(cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
        "math_attention": Switch(cuda.math_sdp_enabled, cuda.enable_math_sdp),
        "math_attention_reduction": Switch(
            cuda.fp16_bf16_reduction_math_sdp_allowed, cuda.allow_fp16_bf16_reduction_math_sdp
        ),
        "cudnn_enabled": _attribute(cudnn, "enabled"),
        "cudnn_benchmark": _attribute(cudnn, "benchmark"),
        "cudnn_deterministic": _attribute(cudnn, "deterministic"),
        "cudnn_tf32": _tf32(cudnn.conv, lambda on: setattr(cudnn, "allow_tf32", on)),
        "cudnn_rnn_tf32": _tf32(
            cudnn.rnn, lambda on: setattr(cudnn.rnn, "fp32_precision", "tf32" if on else "ieee")
        ),
        "nnpack_enabled": Switch(_nnpack_is_enabled, backends.nnpack.set_flags),
        "quantized_engine": _attribute(
            backends.quantized, "engine", tuple(backends.quantized.supported_engines)
        ),
        "mkldnn_enabled": _attribute(mkldnn, "enabled"),
        "mkldnn_deterministic": _attribute(mkldnn, "deterministic"),
        "mkldnn_conv": _attribute(mkldnn.conv, "fp32_precision", _PRECISIONS),
        "mkldnn_rnn": _attribute(mkldnn.rnn, "fp32_precision", _PRECISIONS),
    }


def current() -> dict[str, Any]:
    return {name: switch.read() for name, switch in _switches().items()}


def among(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Those entries of a recording's environment that name a switch, and a value that it takes."""
    return {
        name: saved[name]
        for name, switch in _switches().items()
        if isinstance(saved.get(name), bool | str) and saved[name] in switch.values
    }


@contextmanager
def set_to(values: Mapping[str, Any]) -> Iterator[None]:
    before = current()
    try:
        write(values)
        yield
    finally:
        write(before)


def write(values: Mapping[str, Any]) -> None:
    for name, switch in _switches().items():
        if name in values and switch.read() != values[name]:
            switch.write(values[name])


class Switched:
    """Calls a function under other switches than the rest of the step has."""

    def __init__(self, values: Mapping[str, Any], function: Callable[..., Any]) -> None:
        self.values, self.function = values, function
        self.__name__ = f"switched_{function.__name__}"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        before = {name: _switches()[name].read() for name in self.values}
        write(self.values)
        try:
            return self.function(*args, **kwargs)
        finally:
            write(before)
