"""The precisions, their error bounds and their memory."""

from fairdyn.core.errors import InputError

PRECISIONS = ("auto", "fp32", "mixed", "mixed-fp16", "mixed-bf16", "int8", "nf4")
QUANTIZED = ("int8", "nf4")

# Mean error against fp32 above which a unit is scored again in fp32.
TOLERANCE_NATS = {"mixed-fp16": 0.006, "mixed-bf16": 0.02}

STORED_DTYPE_MIN_PARAMETERS = 2_000_000_000
_MAX_EMBEDDING_PARAMETERS = 600_000_000
_QUANTIZED_BYTES_PER_PARAMETER = {"int8": 1.0, "nf4": 0.6}


def resolve_precision(precision: str, gpu: bool) -> str:
    """Return the precision that labels the results, with `auto` and `mixed` resolved for the device."""
    if precision not in PRECISIONS:
        raise InputError(f"unknown precision {precision!r}; choose from {', '.join(PRECISIONS)}")
    if precision == "auto":
        return "mixed-fp16" if gpu else "fp32"
    if precision == "mixed":
        return "mixed-fp16" if gpu else "mixed-bf16"
    return precision


def keeps_stored_dtype(precision: str, parameter_count: int) -> bool:
    """Return whether the layers' weights stay in the checkpoint's dtype, with no fp32 or half-precision copy."""
    return precision == "mixed-fp16" and parameter_count >= STORED_DTYPE_MIN_PARAMETERS


def estimate_resident_bytes(precision: str, parameter_count: int, stored_bytes: int = 0) -> int:
    """Return the memory that a loaded model holds, with its fp32 embedding and its prepared head.

    `stored_bytes` is the size of the checkpoint's weight files. Without it they are taken to be in half precision.
    """
    embedding_parameters = min(parameter_count, _MAX_EMBEDDING_PARAMETERS)
    if precision in QUANTIZED:
        layer_bytes = _QUANTIZED_BYTES_PER_PARAMETER[precision]
    elif keeps_stored_dtype(precision, parameter_count):
        layer_bytes = max(2.0, stored_bytes / parameter_count)
    else:
        layer_bytes = 4.0 if precision == "fp32" else 6.0
    # The head is at most half of these parameters, and its prepared copy takes up to 6 bytes for each.
    return int(7 * embedding_parameters + layer_bytes * (parameter_count - embedding_parameters))
