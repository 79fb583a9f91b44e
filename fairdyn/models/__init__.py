"""Model construction, weight loading, and the backends that compute hidden states and logits."""
