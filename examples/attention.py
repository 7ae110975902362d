"""Causal attention over padded sequences in NumPy, forward and backward. A fully masked row gives zeros."""

import numpy as np

import nonlin as nl

rng = np.random.default_rng(0)
queries, keys, values = rng.standard_normal((3, 2, 5, 16), np.float32)  # two sequences of five tokens each
is_token = np.arange(5) < np.array([[5], [3]])  # The second sequence ends in padding.
mask = np.tri(5, dtype=bool) & is_token[:, None, :] & is_token[:, :, None]
scaled_softmax = nl.softmax.bind(temperature=np.sqrt(16))

weights = scaled_softmax(queries @ keys.mT, where=mask)
output = weights @ values

# The backward pass. `vjp` is the vector-Jacobian product: it maps the output's gradient to the input's.
d_output = np.ones_like(output)
d_scores = scaled_softmax.vjp(weights, d_output @ values.mT, where=mask, from_output=True)
d_queries = d_scores @ keys
d_keys = d_scores.mT @ queries
d_values = weights.mT @ d_output

print("Attention weights of the padded sequence:", weights[1].round(2), sep="\n")
print("Norm of each query's gradient:", np.linalg.norm(d_queries[1], axis=-1).round(2))
