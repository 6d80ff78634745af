"""Derives the maths library's polynomials and constants, and rewrites the files that hold them.

    python scripts/derive_coefficients.py

Each polynomial is the shortest whose minimax error is within a tolerance, counted in rounding
errors of the type: 2**-24 or 2**-53 of the function's value.
"""

import itertools
import textwrap
from pathlib import Path

import mpmath as mp

mp.mp.dps = 80
STDLIB = Path(__file__).parent.parent / "cubepy" / "stdlib"
DIGITS = {32: 24, 64: 53}
HALF = mp.mpf(1) / 2


def rounded(x, digits):
    with mp.workprec(digits):
        return +x


def nodes(low, high, count):
    middle, radius = (mp.mpf(low) + high) / 2, (mp.mpf(high) - low) / 2
    return [middle - radius * mp.cos(mp.pi * (n + HALF) / count) for n in range(count)]


def remez(samples, terms):
    """The polynomial with the least weighted error on `(x, value, weight)`s, and that error."""
    picks = [round(n * (len(samples) - 1) / terms) for n in range(terms + 1)]
    for _ in range(40):
        chosen = [samples[n] for n in picks]
        rows = [
            [x**k for k in range(terms)] + [(-1) ** n / weight]
            for n, (x, _, weight) in enumerate(chosen)
        ]
        *found, level = mp.lu_solve(rows, [value for _, value, _ in chosen])
        errors = [(mp.polyval(found[::-1], x) - value) * weight for x, value, weight in samples]
        worst = max(map(abs, errors))
        if worst < 1.01 * abs(level):
            break
        picks = [0]
        for n, error in enumerate(errors):
            if error * errors[picks[-1]] < 0:
                picks.append(n)
            elif abs(error) > abs(errors[picks[-1]]):
                picks[-1] = n
        while len(picks) > terms + 1:
            picks.pop(0 if abs(errors[picks[0]]) < abs(errors[picks[-1]]) else -1)
    return found, worst


def fit(bits, tolerance, low, high, whole, head, factor, scale=None):
    """P for `whole(x) = head(x) + factor(x) * P(x)`, with errors relative to `scale` or `whole`."""
    samples = []
    for x in nodes(low, high, 160):
        value = whole(x)
        samples.append((x, (value - head(x)) / factor(x), abs(factor(x) / (scale or whole)(x))))
    wanted, terms = tolerance * mp.mpf(2) ** -DIGITS[bits], 2
    while (found := remez(samples, terms))[1] > wanted:
        terms += 1 + (found[1] > wanted * 10**5)
    return [rounded(c, DIGITS[bits]) for c in found[0]]


def zero(_):
    return 0


def one(_):
    return 1


def same(x):
    return x


def square(x):
    return x * x


def odd(bits, tolerance, function, reach):
    """P for `function(x) = x + x**3 * P(x**2)`."""
    return fit(bits, tolerance, 0, reach**2, lambda s: function(s**HALF) / s**HALF, one, same)


def pieces(x, *widths):
    """Numbers of so many significant bits, whose sum is nearly `x`."""
    found = []
    for width in widths:
        found.append(rounded(x - sum(found), width))
    return found


def cut(x, width, digits):
    """Two positive numbers whose sum is nearly `x`, the first with `width` bits after the point."""
    head = mp.floor(x * 2**width) / 2**width
    return [head, rounded(x - head, digits)]


def scaled_erfc(t):
    a = 3 * (1 + t) / (1 - t)
    return (1 + 2 * a) * mp.erfc(a) * mp.exp(a * a)


def stirling_rest(w):
    z = w**-HALF
    return mp.loggamma(z) - (z - HALF) * mp.log(z) + z - mp.log(2 * mp.pi) / 2


def coefficients(bits):
    """Each name, what it is for, and its numbers."""
    digits, single = DIGITS[bits], bits == 32
    s_max = 3 - mp.sqrt(8)
    first = rounded(mp.pi / 2, digits // 2)
    second = mp.nint((mp.pi / 2 - first) * 2**digits) / 2**digits  # no finer than an angle under 1
    yield (
        "LN2",
        "In two parts; the first times an exponent is exact.",
        cut(mp.ln2, digits - (8 if single else 11), digits),
    )
    yield "LOG10_2", "Likewise.", cut(mp.log10(2), digits - (8 if single else 11), digits)
    yield "LOG2_E", "In two parts.", cut(1 / mp.ln2, digits - 1, digits)
    yield "THIRD", "In two parts.", pieces(mp.mpf(1) / 3, digits, digits)
    yield "HALF_PI", "In three parts.", pieces(mp.pi / 2, digits, digits, digits)
    yield (
        "HALF_PI_SHORT",
        "In parts whose products need no fused multiply-add.",
        [first, second, *pieces(mp.pi / 2 - first - second, digits // 2 + 1, digits)],
    )
    words = 8 if single else 20
    turns = mp.mpf(2) ** (bits * (words - 1))
    with mp.workprec(1400):
        turns, quarter = int(turns / (2 * mp.pi)), int(mp.pi / 4 * 2**bits)
    yield (
        "TURNS",
        "The words of 1 / (2 pi), after one of zeros.",
        [turns >> bits * n & (1 << bits) - 1 for n in reversed(range(words))],
    )
    yield "QUARTER_PI_WORD", "The first word of pi / 4.", [quarter]
    yield (
        "EXP",
        "exp(r) = 1 + r + r^2 P(r), |r| <= ln(2) / 2",
        fit(bits, 0.1, -0.3467, 0.3467, mp.exp, lambda r: 1 + r, square),
    )
    yield (
        "EXPM1",
        "The same, with errors relative to exp(r) - 1.",
        fit(bits, 0.3, -0.3467, 0.3467, mp.expm1, same, square),
    )
    yield (
        "EXP2",
        "2^r = 1 + r P(r), |r| <= 1/2",
        fit(bits, 0.2, -0.5, 0.5, lambda r: 2**r, one, same),
    )
    log_range = (HALF**HALF - 1, 2**HALF - 1)
    if single:
        yield "EXP2_FAST", "The same, shorter.", fit(bits, 64, -0.5, 0.5, lambda r: 2**r, one, same)
        yield (
            "LOG",
            "log(1 + t) = t + t^2 P(t), 1/2 <= (1 + t)^2 <= 2",
            fit(bits, 0.6, *log_range, mp.log1p, same, square),
        )
        yield "LOG_FAST", "The same, shorter.", fit(bits, 64, *log_range, mp.log1p, same, square)
        yield "SIN_FAST", "sin(r) = r + r^3 P(r^2), |r| <= pi / 2", odd(bits, 32, mp.sin, 1.58)
        yield "TANH", "tanh(x) = x + x^3 P(x^2), |x| <= 0.65", odd(bits, 0.3, mp.tanh, 0.65)
    else:
        yield (
            "ATANH",
            "atanh(s) = s + s^3 P(s^2), |s| <= 3 - sqrt(8)",
            odd(bits, 0.1, mp.atanh, s_max),
        )
    yield (
        "ATANH_LONG",
        "atanh(s) = s + s^3 / 3 + s^5 P(s^2), |s| <= 3 - sqrt(8)",
        fit(
            bits,
            2**-10 if single else 2**-13,
            0,
            s_max**2,
            lambda s: mp.atanh(s**HALF) / s**HALF,
            lambda s: 1 + s / 3,
            square,
        ),
    )
    yield "SIN", "sin(r) = r + r^3 P(r^2), |r| <= 0.79", odd(bits, 0.2, mp.sin, 0.79)
    yield (
        "COS",
        "cos(r) = 1 + r^2 P(r^2), |r| <= 0.79",
        fit(bits, 0.2, 0, 0.79**2, lambda s: mp.cos(s**HALF), one, same),
    )
    yield "TAN", "tan(r) = r + r^3 P(r^2), |r| <= 0.79", odd(bits, 0.35, mp.tan, 0.79)
    yield "ASIN", "asin(x) = x + x^3 P(x^2), |x| <= 0.57", odd(bits, 0.4, mp.asin, 0.57)
    yield "ATAN", "atan(x) = x + x^3 P(x^2), |x| <= 1", odd(bits, 0.35, mp.atan, 1)
    yield "SINH", "sinh(x) = x + x^3 P(x^2), |x| <= 1", odd(bits, 0.5, mp.sinh, 1)
    yield (
        "CBRT",
        "cbrt(m) = P(m) to five digits, 1 <= m <= 2",
        fit(bits, 1e-5 * 2**digits, 1, 2, mp.cbrt, zero, one),
    )
    yield (
        "ERF",
        "erf(x) = x + x P(x^2), |x| <= 1",
        fit(bits, 0.7, 0, 1, lambda s: mp.erf(s**HALF) / s**HALF, one, one),
    )
    yield (
        "ERF_TAIL",
        "erfc(1 + t) = 2^P(t), until erf is 1",
        fit(
            bits,
            0.5,
            0,
            3 if single else 5,
            lambda t: mp.log(mp.erfc(1 + t), 2),
            zero,
            one,
            lambda t: 1 / (mp.ln2 * mp.erfc(1 + t)),
        ),
    )
    last = mp.mpf(10.1 if single else 27.3)
    yield (
        "ERFC",
        "(1 + 2x) exp(x^2) erfc(x) = 1 + P((x - 3) / (x + 3)), until erfc is 0",
        fit(bits, 0.3, -1, (last - 3) / (last + 3), scaled_erfc, one, one),
    )
    yield (
        "STIRLING_BASE",
        "(log(2 pi) - 1) / 2, in two parts.",
        pieces((mp.log(2 * mp.pi) - 1) / 2, digits, digits),
    )
    yield (
        "STIRLING",
        "What Stirling's formula lacks is P(1 / z^2) / z, z >= 10.",
        fit(bits, 2**-8, 0, 0.01, stirling_rest, zero, mp.sqrt, one),
    )


def spelled(number, bits):
    if isinstance(number, int):
        return f"0x{number:0{bits // 4}X}"
    return repr(float(number) if bits == 64 else float(f"{float(number):.9g}"))


def row(numbers, bits, prefix=""):
    text = ", ".join(spelled(number, bits) for number in numbers) + "," * (len(numbers) == 1)
    return textwrap.fill(
        f"{prefix}({text}),",
        100,
        initial_indent="    ",
        subsequent_indent=" " * (5 + len(prefix)),
        break_on_hyphens=False,
    )


def write(name, summary, body):
    head = f'"""{summary}\n\nWritten by scripts/derive_coefficients.py.\n"""\n\n# fmt: off\n'
    (STDLIB / name).write_text(head + body)


def write_coefficients():
    tables = {}
    for bits in DIGITS:
        for name, meaning, numbers in coefficients(bits):
            print(f"f{bits} {name}: {len(numbers)}")
            tables.setdefault(f"# {meaning}\n{name}", []).append(row(numbers, bits, f"{bits}: "))
    body = "".join(f"{name} = {{\n" + "\n".join(rows) + "\n}\n" for name, rows in tables.items())
    write("coefficients.py", "Constants by the width of the type. Powers of P rise.", body)


def log_gamma(x):
    return mp.log(abs(mp.gamma(x)))


def log_gamma_zeros():
    """1, 2, and then the two between each pair of poles, from -2 down."""
    yield from (mp.mpf(1), mp.mpf(2))
    for n in itertools.count(2):
        for pole, side in ((-n, -1), (-n - 1, 1)):
            # A zero is about 1 / n! from its pole, so the search is for that distance's logarithm.
            def height(t, pole=pole, side=side):
                return log_gamma(pole + side * mp.exp(t))

            bounds = -100, mp.log(0.6 if side < 0 else 0.4)
            yield pole + side * mp.exp(mp.findroot(height, bounds, solver="anderson"))


def write_gamma_zeros():
    body = (
        "# Each row is a zero in two parts, a scale, and P: log|gamma(x)| = t P(t), where that is\n"
        "# under 1/16 and t = (x - zero) * scale. No float comes so near to the later zeros.\n"
    )
    for bits, digits in DIGITS.items():
        rows, needed = [], 0
        for x in itertools.islice(log_gamma_zeros(), 40):
            scale = 2 ** mp.nint(mp.log(abs(mp.digamma(x)), 2))
            reach = 0.068 * scale / abs(mp.digamma(x))

            def near(t, x=x, scale=scale):
                return log_gamma(x + t / scale)

            nearest = rounded(x, digits)
            if (nearest > 0 or nearest != int(nearest)) and abs(log_gamma(nearest)) < 0.07:
                needed = len(rows) + 1
            terms = fit(bits, 0.2, -1.25 * reach, 1.25 * reach, near, zero, same)
            rows.append([*pieces(x, digits, digits), scale, *terms])
        width = max(map(len, rows[:needed]))
        lines = [row(found + [0.0] * (width - len(found)), bits) for found in rows[:needed]]
        body += f"ZEROS_{bits} = (\n" + "\n".join(lines) + "\n)\n"
    write("gamma_zeros.py", "The logarithm of the gamma function, near its zeros.", body)


if __name__ == "__main__":
    write_coefficients()
    write_gamma_zeros()
