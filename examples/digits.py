"""A network with manual backpropagation in NumPy, trained on handwritten digits with several activations."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import nonlin as nl


def train_network(activation, x, labels, hidden_size=64, epoch_count=40, batch_size=32, learning_rate=0.1):
    """Return a prediction function, and the relative change of the hidden layer's weights."""
    rng = np.random.default_rng(0)
    row_count, feature_count = x.shape
    # The gain preserves the scale of the activations from layer to layer.
    w1 = rng.normal(0, activation.properties.gain / np.sqrt(feature_count), (feature_count, hidden_size))
    w2 = rng.normal(0, 1 / np.sqrt(hidden_size), (hidden_size, 10))
    b1 = np.zeros(hidden_size)
    b2 = np.zeros(10)
    initial_w1 = w1.copy()

    for _ in range(epoch_count):
        for batch in np.array_split(rng.permutation(row_count), row_count // batch_size):
            z = x[batch] @ w1 + b1
            h = activation(z)
            _, d_logits = nl.cross_entropy.value_and_grad(h @ w2 + b2, labels[batch])
            d_z = activation.vjp(z, d_logits @ w2.T)  # the vector-Jacobian product: grad * f'(z)
            w2 -= learning_rate * h.T @ d_logits
            b2 -= learning_rate * d_logits.sum(0)
            w1 -= learning_rate * x[batch].T @ d_z
            b1 -= learning_rate * d_z.sum(0)

    def predict(inputs):
        return (activation(inputs @ w1 + b1) @ w2 + b2).argmax(1)

    weight_change = np.linalg.norm(w1 - initial_w1) / np.linalg.norm(initial_w1)
    return predict, weight_change


def main():
    pixels, labels = load_digits(return_X_y=True)
    x_train, x_test, y_train, y_test = train_test_split(pixels / 16, labels, random_state=0, stratify=labels)
    print("activation   test accuracy  change in hidden weights")
    for name in ("relu", "leaky_relu", "prelu", "elu", "swish", "gelu", "tanh", "sigmoid", "linear", "step"):
        predict, weight_change = train_network(nl.get(name), x_train, y_train)
        accuracy = np.mean(predict(x_test) == y_test)
        print(f"{name:<12} {accuracy:>13.1%} {weight_change:>25.0%}")
    print("\nThe derivative of step is 0, so its hidden layer never learns: the output layer fits random features.")


if __name__ == "__main__":
    main()
