import re

import pytest

from dataflow import ops
from tests.ops.cases import FALLBACK, NATIVE
from tests.ops.harness import check

TABLE = NATIVE | FALLBACK


def test_every_public_operator_has_a_case():
    used = {name for cases in TABLE.values() for name in re.findall(r"ops\.(\w+)", str(cases))}
    assert used == set(ops.__all__)


@pytest.mark.parametrize("backend", ["numpy", "native"])
@pytest.mark.parametrize("family", TABLE)
def test_it_equals_the_reference(family, backend):
    check(TABLE[family], backend, all_native=family in NATIVE)


@pytest.mark.parametrize("family", TABLE)
def test_types_hold_when_every_size_varies(family, backend):
    # Which axes a bare `squeeze` removes depends on their sizes.
    cases = [case for case in TABLE[family] if "squeeze" not in case]
    check(cases if backend == "numpy" else cases[::6], backend, varying=True)
