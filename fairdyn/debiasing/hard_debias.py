"""Hard debiasing (Bolukbasi et al. 2016) of a token embedding matrix."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fairdyn.core.errors import InputError
from fairdyn.debiasing.token_sets import EmbeddingTokens, TokenSet

_BLOCK_ROWS = 4096


def compute_bias_subspace(embeddings: Tensor, definitional_sets: list[TokenSet], directions: int) -> Tensor:
    """Return the first principal components [hidden_size, directions] of the differences within each set."""
    vectors = embeddings[torch.tensor(definitional_sets)].double()
    set_count, class_count, hidden_size = vectors.shape
    max_directions = min(set_count * (class_count - 1), hidden_size)
    if directions > max_directions:
        raise InputError(
            f"hard_debias: directions must be at most {max_directions}, got {directions}; "
            f"{set_count} definitional sets of {class_count} words are single tokens of this tokenizer"
        )
    differences = (vectors - vectors.mean(1, keepdim=True)).flatten(0, 1)
    return torch.linalg.svd(differences, full_matrices=False).Vh[:directions].T


@torch.no_grad()
def debias_embeddings(embeddings: Tensor, tokens: EmbeddingTokens, directions: int, equalize: bool) -> None:
    """Neutralize every row of `embeddings` [vocab_size, hidden_size] but the specific tokens, in place.

    With `equalize`, also make the tokens of each equalized set equidistant from every neutralized row.
    """
    subspace = compute_bias_subspace(embeddings, tokens.definitional_sets, directions)
    specific_rows = embeddings[tokens.specific_tokens]
    basis = subspace.float()
    for block in embeddings.split(_BLOCK_ROWS):
        block -= (block.float() @ basis @ basis.T).to(block.dtype)
    embeddings[tokens.specific_tokens] = specific_rows
    if equalize and tokens.equalized_sets:
        token_ids = torch.tensor(tokens.equalized_sets)
        embeddings[token_ids] = _equalize_sets(embeddings[token_ids].double(), subspace).to(embeddings.dtype)


def _equalize_sets(vectors: Tensor, subspace: Tensor) -> Tensor:
    """Give the words of each set in `vectors` [sets, classes, hidden_size] one component outside `subspace`.

    The paper's vectors have unit length. A model's do not, so each word gets its set's root-mean-square length.
    """
    means = vectors.mean(1, keepdim=True)
    shared = means - means @ subspace @ subspace.T
    offsets = normalize((vectors - means) @ subspace, dim=2) @ subspace.T
    squared_radii = vectors.square().sum(2, keepdim=True).mean(1, keepdim=True) - shared.square().sum(2, keepdim=True)
    return shared + squared_radii.clamp_min(0).sqrt() * offsets
