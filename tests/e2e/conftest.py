import pytest

from sanitizers import assert_no_reports, reporting_to

pytest.register_assert_rewrite("harness", "streams")


@pytest.fixture(scope="session", autouse=True)
def _own_state_folder(tmp_path_factory):
    """So that the deaths which tests cause stay out of the user's `coppice doctor --report`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="module", autouse=True)
def _report_folder(tmp_path_factory):
    """It outlasts the module's servers, whose leaks show only as they exit."""
    folder = tmp_path_factory.mktemp("sanitizers")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in reporting_to(folder).items():
            patch.setenv(name, value)
        yield folder
    assert_no_reports(folder)


@pytest.fixture(autouse=True)
def _no_sanitizer_reports(_report_folder):
    yield
    assert_no_reports(_report_folder)
