from functools import cache, partial

import pytest

import kerbitat


@pytest.fixture(scope="session")
def job():
    """The dry run of one of `strategies`, by its name. Each is made once."""
    pytest.importorskip("torch")
    from tests.distributed import strategies

    @cache
    def dry_run(name, gpus, **options):
        return kerbitat.dry_run(partial(getattr(strategies, name), **options), gpus=gpus)

    return dry_run
