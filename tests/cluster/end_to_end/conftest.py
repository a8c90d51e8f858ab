import pytest

from tests.support.cluster.shared_ray import shared_ray


@pytest.fixture(scope="package")
def ray_address():
    with shared_ray() as (address, environment), pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_AUTH_TOKEN", raising=False)
        for name, value in environment.items():
            patch.setenv(name, value)
        yield address
