"""Private symbols of transformers. Each has a contract test."""

from transformers import Trainer


def keep_dataset_column(trainer: Trainer, column: str) -> None:
    """Exempt `column` from `remove_unused_columns`, which drops whatever the model's `forward` does not name."""
    trainer._set_signature_columns_if_needed()
    trainer._signature_columns.append(column)
