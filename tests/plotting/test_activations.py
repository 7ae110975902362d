"""`plot`."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.special import expit

import nonlin as nl


def test_plots_values_left_and_derivatives_right():
    figure = nl.plot(["Tanh", nl.leaky_relu.bind(negative_slope=0.2)], xlim=(-1, 2))
    assert isinstance(figure, Figure)
    (tanh, leaky), (tanh_derivative, _) = (axes.lines for axes in figure.axes)
    x = tanh.get_xdata()
    assert (x[0], x[-1], leaky.get_label()) == (-1, 2, "leaky_relu(negative_slope=0.2)")
    np.testing.assert_allclose(tanh.get_ydata(), np.tanh(x))
    np.testing.assert_allclose(tanh_derivative.get_ydata(), np.cosh(x) ** -2)
    assert figure._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["softmax", "glu"])
def test_multivariate_function_is_plotted_along_first_input(name):
    (value,), (derivative,) = (axes.lines for axes in nl.plot(name).axes)
    x = value.get_xdata()
    np.testing.assert_allclose(value.get_ydata(), expit(x))
    np.testing.assert_allclose(derivative.get_ydata(), expit(x) * expit(-x))


@pytest.mark.parametrize(("arguments", "message"), [({"activations": "mse"}, "loss"), ({"xlim": (1, 1)}, "xlim")])
def test_invalid_argument_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        nl.plot(**{"activations": "relu", **arguments})


def test_coinciding_curves_on_existing_axes_get_distinct_line_styles():
    axes = Figure().subplots()
    assert nl.plot(["swish", "silu"], ax=axes) is axes.figure
    assert [line.get_linestyle() == "-" for line in axes.lines] == [True, False]  # The first stays visible.
