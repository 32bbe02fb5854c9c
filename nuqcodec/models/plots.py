"""Plots the errors of a model comparison by layer and tensor role."""

import io
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from nuqcodec.files import TensorInfo
from nuqcodec.files.atomic import open_for_atomic_write
from nuqcodec.files.file_access import expand_path
from nuqcodec.models.error_statistics import ErrorStatistics
from nuqcodec.models.model_comparison import Comparison
from nuqcodec.models.planning.tensor_roles import TensorRole, classify_tensors

_IMAGE_SUFFIXES = (".png", ".svg", ".pdf")
_MARKERS = "osD^v<>PX*hp8"


def check_plot_path(path: Path) -> None:
    """Raise `ValueError` unless `path` ends in .png, .svg or .pdf and matplotlib is installed."""
    if path.suffix.lower() not in _IMAGE_SUFFIXES:
        raise ValueError(f"cannot write a plot to {path}: the suffix must be one of {', '.join(_IMAGE_SUFFIXES)}")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise ValueError("plotting requires matplotlib: pip install 'nuqcodec[plot]'") from None


def group_errors_by_role(
    comparisons: Iterable[Comparison], infos: Mapping[str, TensorInfo]
) -> dict[TensorRole, dict[int | None, ErrorStatistics]]:
    """Group the nonzero errors by role, then by layer index, which is None outside the layers.

    Errors of tensors with the same role and layer, such as a layer's experts, are merged.
    """
    classifications = classify_tensors(infos)
    errors: dict[TensorRole, dict[int | None, ErrorStatistics]] = defaultdict(lambda: defaultdict(ErrorStatistics))
    for name, error, _ in comparisons:
        if error and error.squared:
            role, layer = classifications[name].role, classifications[name].layer
            errors[role][layer] = errors[role][layer].merge_with(error)
    return {role: dict(errors[role]) for role in TensorRole if role in errors}


def plot_errors(comparisons: Iterable[Comparison], infos: Mapping[str, TensorInfo], path: Path, title: str) -> None:
    """Plot relative RMS error against layer index, with one line for each tensor role.

    Tensors outside the layers appear as horizontal dashed lines.

    Args:
        comparisons: The result of `compare`.
        infos: The original model's `info`, from which the roles are inferred.
        path: The image file, ending in .png, .svg or .pdf. It is written atomically.
        title: The plot's title.

    Raises:
        ValueError: `path` has another suffix, or matplotlib is not installed.
    """
    check_plot_path(path)
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure = Figure(figsize=(10, 5), dpi=120, layout="constrained")
    axes = figure.subplots()
    for index, (role, errors) in enumerate(group_errors_by_role(comparisons, infos).items()):
        layers = sorted(layer for layer in errors if layer is not None)
        if layers:
            relative = [errors[layer].relative for layer in layers]
            axes.plot(
                layers, relative, color=f"C{index}", marker=_MARKERS[index], fillstyle="none", linewidth=1, label=role
            )
        if None in errors:
            label = f"{role}, outside the layers" if layers else role
            axes.axhline(errors[None].relative, color=f"C{index}", linestyle="--", linewidth=1, label=label)
    if axes.lines:
        figure.legend(loc="outside right upper", frameon=False)
    else:
        axes.text(0.5, 0.5, "No measured tensor differs", ha="center", transform=axes.transAxes)
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="layer", ylabel="relative RMS error", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    figure.savefig(image := io.BytesIO(), format=path.suffix[1:].lower())
    with open_for_atomic_write(expand_path(path)) as file:
        file.write(image.getvalue())
