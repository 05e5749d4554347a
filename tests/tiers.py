"""Which of a test's methods run in the quick tests, in CI, and only on request."""

import pytest

METHODS = ("em", "vi", "svi", "gibbs", "nuts", "guide")


def methods(*extended, quick=(), among=METHODS):
    """The `quick` ones always run and the `extended` ones in CI. The others are exhaustive."""

    def marks(method):
        if method in quick:
            return []
        return [pytest.mark.extended, *[pytest.mark.exhaustive] * (method not in extended)]

    return [pytest.param(method, marks=marks(method)) for method in among]
