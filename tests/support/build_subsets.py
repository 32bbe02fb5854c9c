"""A pytest plugin that selects the tests for each build of test_other_builds.py, with `--build-subset=NAME`.

It selects by parameter value, defining class and marker, so that renaming a test cannot change the selection.
"""

from nuqcodec import codec
from nuqcodec.testing.check_gptq import GptqChecks
from nuqcodec.testing.check_indexed_linear import IndexedLinearChecks
from nuqcodec.testing.check_linear import LinearChecks


def is_defined_in(item, checks_class):
    return item.function in vars(checks_class).values()


def get_parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def uses_portable_isa(item):
    """Return whether the `isa` or `backend` fixture selects the portable kernels, which native builds test already."""
    parameters = get_parameters(item)
    return parameters.get("isa") == "portable" or parameters.get("backend") == "cpu-portable"


def is_selected_for_neon(item):
    if uses_portable_isa(item):
        return False
    if is_defined_in(item, IndexedLinearChecks):  # the other checks are of the scheduler, which all ISAs share
        return get_parameters(item).get("precision") == "fast"
    # Emulated BLAS is too slow for the conformance suite's GPTQ checks; test_cpu_gptq.py covers the kernel.
    return not is_defined_in(item, GptqChecks)


def is_selected_for_sanitizers(item):
    if is_defined_in(item, IndexedLinearChecks):  # the checks of `linear` cover the other ISAs' kernels
        return get_parameters(item).get("isa") == codec.get_supported_isas()[0]
    return not item.get_closest_marker("skip_under_sanitizers")


SUBSETS = {
    "all": lambda item: True,
    "neon": is_selected_for_neon,
    # Only the matmul kernels use the dot-product extension.
    "neon-dotprod": lambda item: (
        is_selected_for_neon(item) and (is_defined_in(item, LinearChecks) or is_defined_in(item, IndexedLinearChecks))
    ),
    "sanitizers": is_selected_for_sanitizers,
}


def pytest_addoption(parser):
    parser.addoption("--build-subset", choices=list(SUBSETS), default="all", help="run only the tests for this build")


def pytest_collection_modifyitems(config, items):
    is_selected = SUBSETS[config.getoption("--build-subset")]
    config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
    items[:] = filter(is_selected, items)
