"""Results do not depend on how many threads OpenMP grants."""

import pytest

from tests.support import python

SCRIPT = """
import torch, prenorm
from tests.support import assert_all_close, exact_results, results
torch.set_num_threads(8)
encoder, x = prenorm.Encoder(1, 128, 4, 256).eval(), torch.randn(3, 90, 128)
exact = exact_results(encoder, x)
assert_all_close(results(encoder, x), exact)
with torch.autocast("cpu"):
    assert_all_close(results(encoder, x), exact, 5e-2)
for precision, tolerance in ((None, 2e-5), ("bf16", 2e-2), ("int8", 2e-2)):
    assert_all_close([prenorm.freeze(encoder, precision)(x)[0]], exact[:1], tolerance)
"""


@pytest.mark.parametrize(
    "setting", ["OMP_THREAD_LIMIT=1", "OMP_THREAD_LIMIT=3", "OMP_DYNAMIC=true"]
)
def test_fewer_threads_than_were_asked_for(setting):
    python("-c", SCRIPT, **dict([setting.split("=")]))
