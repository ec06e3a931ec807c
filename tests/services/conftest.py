import pytest

from tests.loops import On


@pytest.fixture(params=["static", "trio", "asyncio"])
def run_in_real_time(request):
    """For graphs with threads, whose work a virtual clock would take for idleness."""
    if request.param == "static":
        return lambda program, feeds: program.run_static(feeds)
    on = On(request.param)
    return lambda program, feeds: on(lambda: on.run(program, feeds), virtual=False)
