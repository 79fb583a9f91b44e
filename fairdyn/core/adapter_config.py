"""Which PEFT adapters can be scored, decided from their config without importing peft."""

from collections.abc import Mapping

from fairdyn.core.errors import CheckpointError

# Methods that change position-wise modules only, so that the adapted model is an ordinary transformers model.
SUPPORTED_PEFT_TYPES = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "VERA", "LN_TUNING", "TRAINABLE_TOKENS")

# LoRA options that act in `PeftModel.forward`, or that depend on other tokens than the current one.
_UNSCORABLE_OPTIONS = ("alora_invocation_tokens", "arrow_config", "monteclora_config", "use_qalora")

# LoRA options that change the base in a way that cannot be reverted. A live model needs no reverting.
_IRREVERSIBLE_OPTIONS = ("layer_replication", "target_parameters", "megatron_config", "kasa_config", "use_bdlora")

# The other initializations (PiSSA, OLoRA, LoftQ, ...) subtract the initial adapter from the base weights.
_BASE_PRESERVING_INITIALIZATIONS = (True, False, None, "gaussian", "orthogonal", "eva")


def check_adapter_method(settings: Mapping[str, object]) -> None:
    """Raise `CheckpointError` unless a model with this adapter installed can be scored.

    Args:
        settings: The content of adapter_config.json.
    """
    peft_type = getattr(settings.get("peft_type"), "value", settings.get("peft_type"))
    if peft_type not in SUPPORTED_PEFT_TYPES:
        raise CheckpointError(
            f"adapters with peft_type {peft_type} cannot be scored; supported: {', '.join(SUPPORTED_PEFT_TYPES)}"
        )
    for option in _UNSCORABLE_OPTIONS:
        if settings.get(option):
            raise CheckpointError(f"{peft_type} adapters that set {option} cannot be scored")


def check_adapter_config(settings: Mapping[str, object]) -> None:
    """Raise `CheckpointError` unless this saved adapter can be applied to a resident base and removed again.

    Args:
        settings: The content of adapter_config.json.
    """
    check_adapter_method(settings)
    for option in _IRREVERSIBLE_OPTIONS:
        if settings.get(option):
            raise CheckpointError(
                f"adapters that set {option} cannot be applied to a resident base; "
                "save the result of merge_and_unload() instead"
            )
    initialization = settings.get("init_lora_weights")
    if initialization not in _BASE_PRESERVING_INITIALIZATIONS:
        raise CheckpointError(
            f"an adapter with init_lora_weights={initialization!r} was trained on modified base weights; save it with "
            "path_initial_model_for_weight_conversion, or save the result of merge_and_unload()"
        )
