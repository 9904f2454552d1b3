"""Fits the polynomials of the kernel language's vector functions, and prints their module.

    python tools/fit_polynomials.py > src/stridewise/lang/polynomials.py && ruff format src

Each fit minimises the largest error that the polynomial adds to the final function, by Lawson's
reweighted least squares in 120-digit arithmetic. Needs mpmath.
"""

import mpmath as mp

mp.mp.dps = 120
HALF_LN2 = mp.log(2) / 2 * mp.mpf("1.001")
LARGEST_RATIO = (mp.sqrt(2) - 1) / (mp.sqrt(2) + 1)
NORMAL_LIMIT = mp.mpf(30)  # Beyond its root, the normal distribution function rounds to 1 in float32.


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


def fit_ratio(function, weight, high, terms):
    """P and Q, with Q(0) = 1. Each round fits P - function Q, over the last round's Q."""
    count = 12 * terms
    points = [high * (1 - mp.cos(mp.pi * (i + 0.5) / count)) / 2 for i in range(count)]
    values, emphasis, q = list(map(function, points)), [mp.mpf(1)] * count, [1]
    powers = ([x**power for power in range(terms)] for x in points)
    rows = mp.matrix([[*row, *(-y * power for power in row[1:])] for row, y in zip(powers, values)])
    for _ in range(30):
        scale = mp.diag([mp.sqrt(e) * weight(x) / mp.polyval(q[::-1], x) for e, x in zip(emphasis, points)])
        matrix, target = scale * rows, scale * mp.matrix(values)
        solution = list(mp.lu_solve(matrix.T * matrix, matrix.T * target))
        p, q = solution[:terms], [1, *solution[terms:]]
        ratios = (mp.polyval(p[::-1], x) / mp.polyval(q[::-1], x) for x in points)
        errors = [abs(ratio - y) * weight(x) for ratio, x, y in zip(ratios, points, values)]
        emphasis = [e * error / max(errors) + mp.mpf("1e-12") for e, error in zip(emphasis, errors)]
    return tuple(map(float, p)), tuple(map(float, q))


def normal_rest(square):
    return (mp.ncdf(mp.sqrt(square)) - 0.5) / mp.sqrt(square)


def exp_rest(r):
    return (mp.expm1(r) - r) / r**2


def log_rest(z):
    return (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z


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
    "ERF": (
        "erf(x) = 1 - exp(x P(x)), from 0 to 4 in float32 and to 6 in float64, where it rounds to 1",
        *(lambda x: mp.log(mp.erfc(x)) / x, lambda x: x * mp.erfc(x) / mp.erf(x), 0, (4, 8), (6, 24)),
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
    print("\n# The normal distribution function is 1 / 2 + x P(x^2) / Q(x^2), for x^2 up to the limit.")
    print(f"NORMAL_LIMIT = {float(NORMAL_LIMIT)}")
    for name, coefficients in zip("PQ", fit_ratio(normal_rest, mp.sqrt, NORMAL_LIMIT, 6)):
        print(f"NORMAL_{name} = {{'float32': {coefficients}}}")
