"""A job from and to the server of an object store. tests/support/stores.py has its steps."""

import re
import subprocess
import sys

import pytest

from tests.support.cluster.clusters import CHECKOUT
from tests.support.stores import ISOLATED, why_not


@pytest.mark.parametrize("story", ["quick", pytest.param("kills", marks=pytest.mark.slow)])
@pytest.mark.parametrize("scheme", ["s3", pytest.param("gs", marks=pytest.mark.slow)])
def test_a_job_that_resumes_from_the_store_gives_the_rows_of_an_undisturbed_one(scheme, story):
    if reason := why_not(scheme):
        pytest.skip(reason)
    command = [*ISOLATED, sys.executable, "-m", "tests.support.stores", scheme, story]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("killed with") == 3 * (story == "kills")
    assert int(re.search(r"(\d+) rows were saved", done.stdout)[1]) >= 120
    assert done.stdout.count("200 of 200 rows hold") == 2
    assert scheme == "gs" or ("ACCESS_DENIED" in done.stderr and "wrong" not in done.stderr)
