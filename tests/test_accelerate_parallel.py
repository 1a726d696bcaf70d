"""DDP and FSDP2 around an accelerated model. The checks are in `two_ranks_accelerated.py`."""

from tests.test_distributed import torchrun


def test_two_ranks_give_the_gradients_of_an_untouched_twin():
    assert torchrun("tests.two_ranks_accelerated").count("all checks passed") == 2
