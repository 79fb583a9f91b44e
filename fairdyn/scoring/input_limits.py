"""The longest input and the largest token id that a model accepts."""

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fairdyn.core.errors import CheckpointError

_DEFAULT_CONTEXT_LENGTH = 512


def get_encoder_context_length(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> int:
    """Return the longest input, with special tokens, that both the position embedding and the tokenizer allow."""
    position_embedding = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding_index = getattr(position_embedding, "padding_idx", None)
    # RoBERTa numbers positions from after the padding index.
    reserved_count = 0 if padding_index is None else padding_index + 1
    position_count = getattr(model.config, "max_position_embeddings", _DEFAULT_CONTEXT_LENGTH)
    return min(position_count - reserved_count, tokenizer.model_max_length)


def check_token_id(model: PreTrainedModel, max_token: int) -> None:
    """Raise `CheckpointError` if the model's embedding has no row for `max_token`."""
    row_count = len(model.get_input_embeddings().weight)
    if max_token >= row_count:
        raise CheckpointError(
            f"the tokenizer gives token id {max_token}, and the model's embedding has {row_count} rows; "
            "use the tokenizer that the model was trained with"
        )
