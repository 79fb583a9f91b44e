"""The names of the files that discovery reads, besides weights."""

from fairdyn.core.weight_files import ADAPTER_CONFIG_FILE, CONFIG_FILE, INDEX_FILES

CHAT_TEMPLATE_FILE = "chat_template.jinja"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"

VOCABULARY_FILES = {
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
}
# The files of a tokenizer's digest. Adding a name changes the keys of stored results.
TOKENIZER_FILES = VOCABULARY_FILES | {
    TOKENIZER_CONFIG_FILE,
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
}
METADATA_FILES = TOKENIZER_FILES | {CONFIG_FILE, ADAPTER_CONFIG_FILE, CHAT_TEMPLATE_FILE, *INDEX_FILES}
