"""Fits the polynomials of the kernel language's vector functions, and prints their module.

    python tools/fit_polynomials.py > src/stridewise/lang/polynomials.py && ruff format src

Each fit minimises the largest error that the polynomial adds to the final function, by Lawson's
reweighted least squares in 60-digit arithmetic. Needs mpmath.
"""

import mpmath as mp

mp.mp.dps = 60
HALF_LN2 = mp.log(2) / 2 * mp.mpf("1.001")
LARGEST_RATIO = (mp.sqrt(2) - 1) / (mp.sqrt(2) + 1)


def fit(function, weight, low, high, terms):
    """Coefficients, lowest power first."""
    count = 6 * terms
    points = [low + (high - low) * (1 - mp.cos(mp.pi * (i + 0.5) / count)) / 2 for i in range(count)]
    rows = [[weight(x) * x**power for power in range(terms)] for x in points]
    targets = [weight(x) * function(x) for x in points]
    emphasis = [mp.mpf(1)] * count
    for _ in range(20):
        scale = mp.diag([mp.sqrt(e) for e in emphasis])
        matrix, target = scale * mp.matrix(rows), scale * mp.matrix(targets)
        coefficients = mp.lu_solve(matrix.T * matrix, matrix.T * target)
        errors = [abs(e) for e in mp.matrix(rows) * coefficients - mp.matrix(targets)]
        emphasis = [e * error / max(errors) + mp.mpf("1e-12") for e, error in zip(emphasis, errors)]
    return tuple(float(c) for c in coefficients)


def exp_rest(r):
    return (mp.expm1(r) - r) / r**2


def log_rest(z):
    return (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z


def erf_rest(z):
    return mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1


def erfc(t):
    return mp.erfc(t + 1)


# name: (comment, function, weight, low, (high, terms) in float32, (high, terms) in float64)
FITS = {
    "EXP": (
        "exp(r) = 1 + r + r^2 P(r), for |r| <= ln(2) / 2",
        *(exp_rest, lambda r: r**2 / mp.exp(r), -HALF_LN2, (HALF_LN2, 4), (HALF_LN2, 10)),
    ),
    "EXPM1": (
        "The same, with the error measured against exp(r) - 1",
        *(exp_rest, lambda r: abs(r), -HALF_LN2, (HALF_LN2, 5), (HALF_LN2, 11)),
    ),
    "LOG": (
        "log((1 + s) / (1 - s)) = 2 s + s^3 P(s^2), where that ratio is within a factor of sqrt(2) of 1",
        *(log_rest, lambda z: z, 0, (LARGEST_RATIO**2, 3), (LARGEST_RATIO**2, 7)),
    ),
    "ERF_NEAR": ("erf(x) = x + x P(x^2), for |x| <= 1", erf_rest, lambda z: 1, 0, (1, 7), (1, 13)),
    "ERF_FAR": (
        "erf(x) = 1 - exp(P(x - 1)), from 1 to 4 in float32 and to 6 in float64, where it rounds to 1",
        *(lambda t: mp.log(erfc(t)), erfc, 0, (3, 7), (5, 18)),
    ),
}

if __name__ == "__main__":
    print('"""Polynomial coefficients, lowest power first. Written by tools/fit_polynomials.py."""')
    for name, (comment, function, weight, low, single, double) in FITS.items():
        tables = {
            "float32": fit(function, weight, low, *single),
            "float64": fit(function, weight, low, *double),
        }
        print(f"\n# {comment}.\n{name} = {tables}")
