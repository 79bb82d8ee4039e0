"""Only `make test-newest-triton` collects this: elsewhere a Triton that is too new is no fault of ours."""

from warpwave.runtime import versions


def test_hopper_is_tried_on_this_release():
    assert versions.installed() <= versions.NEWEST_WITH_HOPPER, (
        "hopper's tests skip on this Triton, and its users get portable. "
        "Raise versions.NEWEST_WITH_HOPPER, and port whatever then fails."
    )
