"""Checks of the references and the error measure in `proof`, which do not involve nonlin."""

import mpmath
import numpy as np
import pytest
from mpmath import mpf

from proof import baselines, docs_tables, samples
from proof.catalog import CATALOG
from proof.exhaustive import iter_float32_blocks, scan_float32
from proof.operations import OPERATIONS
from proof.ulps import DTYPES, FloatFormat, compute_ulp_error

REFERENCES = CATALOG | OPERATIONS
FLOAT32 = DTYPES["float32"]
FLOAT64 = DTYPES["float64"]
POINTS = [-30.1, -4.3, -2.7, -0.8, -0.3, -1e-5, 1e-5, 0.2, 0.7, 1.6, 3.4, 7.1, 30.1]


def logistic(x):
    return 1 / (1 + mpmath.exp(-x))


# The published formulas of the functions whose references are rearranged.
TEXTBOOK_FORMULAS = {
    "sigmoid": logistic,
    "tanh": mpmath.tanh,
    "gelu": lambda x: x * mpmath.ncdf(x),
    "gelu_tanh": lambda x: x / 2 * (1 + mpmath.tanh(mpmath.sqrt(2 / mpmath.pi) * (x + mpf("0.044715") * x**3))),
    "quick_gelu": lambda x: x * logistic(mpf("1.702") * x),
    "mish": lambda x: x * mpmath.tanh(mpmath.log(1 + mpmath.exp(x))),
    "softplus": lambda x: mpmath.log(1 + mpmath.exp(x)),
    "log_sigmoid": lambda x: mpmath.log(logistic(x)),
    "squareplus": lambda x: (x + mpmath.sqrt(x * x + 4)) / 2,
    "tanhshrink": lambda x: x - mpmath.tanh(x),
    "lisht": lambda x: x * mpmath.tanh(x),
    "laplace": lambda x: mpmath.ncdf(x, mpf("0.707107"), mpf("0.282095")),
    "telu": lambda x: x * mpmath.tanh(mpmath.exp(x)),
    "log1mexp": lambda x: mpmath.log(1 - mpmath.exp(-abs(x))),
    "logcosh": lambda x: mpmath.log(mpmath.cosh(x)),
}


@pytest.mark.parametrize("name", TEXTBOOK_FORMULAS)
def test_rearranged_references_equal_textbook_formulas(name):
    with mpmath.workprec(4000):
        for x in map(mpf, POINTS):
            assert abs(REFERENCES[name].formula(x)[0] / TEXTBOOK_FORMULAS[name](x) - 1) < 1e-24


@pytest.mark.parametrize("name", REFERENCES)
def test_reference_derivatives_match_numerical_differentiation(name):
    reference = REFERENCES[name]
    # The derivatives of these two functions are tiny relative to their values.
    with mpmath.workprec(4000 if name in ("laplace", "telu") else 300):
        for x in (mpf(x) for x in POINTS if reference.is_in_domain(x) and abs(x) < 8):
            for order in (1, 2):
                numerical_derivative = mpmath.diff(lambda x, order=order: mpf(reference.formula(x)[order - 1]), x)
                assert abs(reference.formula(x)[order] - numerical_derivative) <= 1e-22 * abs(numerical_derivative), (
                    x,
                    order,
                )


@pytest.mark.parametrize("name", [name for name in CATALOG if baselines.build_torch_functions(name)])
def test_references_match_torch_including_at_kinks(name):
    x = np.array([*CATALOG[name].kinks, *POINTS], FLOAT32)
    x = x[CATALOG[name].is_in_domain(x)]
    for torch_function, exact in zip(
        baselines.build_torch_functions(name), CATALOG[name].evaluate_exact(x), strict=False
    ):
        np.testing.assert_allclose(torch_function(x), exact.astype(float), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["sparse_plus", "sparse_sigmoid"])
def test_references_absent_from_torch_match_jax(name):
    x = np.array(POINTS, FLOAT32)
    np.testing.assert_allclose(
        baselines.build_jax_functions(name)[0](x), CATALOG[name].evaluate_exact(x)[0].astype(float), rtol=1e-6
    )


def make_rounded_reference(reference, order):
    def evaluate(x):
        with np.errstate(over="ignore"):
            return reference.evaluate_long_double(x)[order].astype(x.dtype)

    return evaluate


@pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="long double is no wider than float64 here")
@pytest.mark.parametrize("name", REFERENCES)
def test_long_double_reference_is_accurate_enough_for_float64(name):
    reference = REFERENCES[name]
    x = samples.sample_random_inputs(reference, FLOAT64, 64, np.random.default_rng(1))
    x = x[np.isfinite(x) & reference.is_in_domain(x)]
    for order, exact in enumerate(reference.evaluate_exact(x)):
        assert (
            samples.compute_errors(reference, order, x, make_rounded_reference(reference, order)(x), exact).max() < 1.5
        )


@pytest.mark.parametrize("name", ["mish", "ops.erf", "ops.sin"])  # together they use every series
def test_float32_scan_reports_half_ulp_for_correctly_rounded_results(name):
    reference = REFERENCES[name]
    for error in scan_float32(
        reference, [make_rounded_reference(reference, 0), make_rounded_reference(reference, 1)], stride=200_003
    ):
        assert 0.49 < error.ulps < 0.501


def test_float32_scan_detects_injected_errors():
    reference = CATALOG["relu"]

    def make_faulty_function(order, is_faulty, wrong_result):
        return lambda x: np.where(is_faulty(x), np.float32(wrong_result), make_rounded_reference(reference, order)(x))

    value = make_faulty_function(0, lambda x: x == 1.5, 1.5 + 5 * 2.0**-23)
    derivative = make_faulty_function(1, np.isnan, 0)
    value_error, derivative_error = scan_float32(reference, [value, derivative], stride=2**16)
    assert value_error == (5, 1.5)
    assert derivative_error.ulps == np.inf
    assert np.isnan(derivative_error.x)


def test_float32_blocks_cover_every_strided_bit_pattern():
    stride = 1021
    visited = np.concatenate([block.view(np.uint32).copy() for block in iter_float32_blocks(stride)])
    np.testing.assert_array_equal(visited, np.arange(0, 2**32, stride))


@pytest.mark.parametrize(
    ("actual", "exact", "is_near_root", "expected"),
    [
        (1 + 3 * 2.0**-23, 1, False, 3),
        (1, 1 - 2.0**-23, False, 2),  # in ULP of the exact result
        (0, 9e-36, False, 0),
        (2.0**-116, 0, False, 2.0**33),
        (0, 2.0**-116, False, 2.0**23),
        (2.0**-24, 0, True, 2),
        (1 + 2.0**-23, 1, True, 1),
        (np.inf, 1e39, False, 0),
        (np.inf, np.inf, False, 0),
        (-np.inf, 1e39, False, np.inf),
        (np.inf, 2.0**127, False, 2.0**23 - 1),
        (3e38, np.inf, False, np.inf),
        (np.nan, 0, False, np.inf),
        (0, np.nan, False, np.inf),
        (np.nan, np.nan, False, 0),
    ],
)
def test_ulp_error_matches_definition(actual, exact, is_near_root, expected):
    with np.errstate(all="ignore"):
        error = compute_ulp_error(
            np.longdouble([actual]), np.longdouble([exact]), FloatFormat.from_dtype(FLOAT32), np.array([is_near_root])
        )
    assert error == expected


def test_root_neighborhood_has_radius_one():
    derivative_root = float(-1 - mpmath.lambertw(1 / mpmath.e))
    assert CATALOG["silu"].get_root_neighborhoods(1)[0] == pytest.approx(
        (derivative_root - 1, derivative_root + 1), rel=1e-15
    )
    assert CATALOG["gelu"].roots == {0: [], 1: [pytest.approx(-0.7517915)], 2: [-(2**0.5), 2**0.5]}


def test_write_row_preserves_other_rows_and_text(tmp_path):
    path = tmp_path / "page.md"
    path.write_text("Text.\n\n<!-- t -->\n| f | a | b |\n| - | - | - |\n| `y` | 1 |  |\n\nMore.\n")
    docs_tables.write_row("t", "x", [2.01, 1e9], ["x", "y"], path)
    assert docs_tables.read_rows("t", path) == {"x": ["2.1", "> 1e6"], "y": ["1", ""]}
    assert path.read_text().endswith("| `y` | 1 |  |\n\nMore.\n")
