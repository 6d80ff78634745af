"""Whatever is wrong with a kernel, the user gets a CompileError at a line of their own.

CUBEPY_WILD_KERNELS sets how many random kernels are tried.
"""

import os

import pytest

from cubepy import CompileError, FeatureNotSupported
from cubepy.frontend.lower import INTERNAL
from tests.frontend import invalid_kernels
from tests.frontend.tools import define, lowered

pytestmark = pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")
RANK = {"t.ndim": 2}


def test_the_kernel_that_holds_the_mistakes_is_valid():
    source = invalid_kernels.HEADER + "    x[i] = typed(f, x) + p.norm() + body.at.x + TABLE[i]\n"
    assert any(op.name == "store" for op in lowered(define(source)["kernel"], **RANK).walk())


@pytest.mark.parametrize("first", range(len(invalid_kernels.MISTAKES)))
def test_a_mistake_is_named_at_its_line(first):
    for seed in range(first, 2 * len(invalid_kernels.MISTAKES), len(invalid_kernels.MISTAKES)):
        source, line, message = invalid_kernels.mistaken(seed)
        names = define(source)
        with pytest.raises(CompileError) as caught:
            lowered(names["kernel"], **RANK)
        outermost = [*caught.value.location.chain()][-1]
        assert message in caught.value.message
        assert (caught.value.file, outermost.line) == (names["__file__"], line)
        assert source.splitlines()[line - 1].strip() in str(caught.value)


def test_wild_kernels_compile_or_get_a_located_error():
    count, refused = int(os.environ.get("CUBEPY_WILD_KERNELS", "300")), 0
    for seed in range(count):
        names = define(source := invalid_kernels.wild(seed))
        try:
            lowered(names["kernel"], **RANK)
        except FeatureNotSupported as error:
            assert names["__file__"] in str(error), source
        except CompileError as error:
            refused += 1
            assert INTERNAL not in error.message, source
            assert error.file == names["__file__"], source
            assert error.location.text.strip() in source
    assert count / 2 < refused < count
