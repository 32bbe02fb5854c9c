"""The recipes of llama-quantize, as tables of rules that map a tensor's role and layer to a type.

docs/recipes.md lists them for users.
"""

from collections.abc import Callable
from typing import NamedTuple

from nuqcodec.core.formats import Format
from nuqcodec.models.planning.hyperparameters import ModelHyperparameters
from nuqcodec.models.planning.tensor_roles import TensorRole

FLOAT_WEIGHT_TYPES = ("F32", "F16", "BF16")
WEIGHT_TYPES = (*(format for format in Format if not format.for_activations), *FLOAT_WEIGHT_TYPES)


class RuleContext(NamedTuple):
    """The values on which a rule's conditions depend, for one tensor.

    Attributes:
        layer: The tensor's layer index.
        layer_count: The number of layers in its sequence of layers.
        hyperparameters: The model's hyperparameters.
        has_imatrix: Whether an imatrix or a calibration is used.
    """

    layer: int
    layer_count: int
    hyperparameters: ModelHyperparameters
    has_imatrix: bool


def _uses_more_bits(context: RuleContext) -> bool:
    """llama.cpp's `use_more_bits`: the first and last eighth of the layers, and every third layer between them."""
    start, stop = context.layer_count // 8, 7 * context.layer_count // 8
    return not start <= context.layer < stop or (context.layer - start) % 3 == 2


CONDITIONS: dict[str, Callable[[RuleContext], bool]] = {
    "first two": lambda context: context.layer < 2,
    "first four": lambda context: context.layer < 4,
    "first eighth": lambda context: context.layer < context.layer_count // 8,
    "first sixteenth": lambda context: context.layer < context.layer_count // 16,
    "more bits": _uses_more_bits,
    "gqa >= 4": lambda context: context.hyperparameters.gqa_ratio >= 4,
    "eight experts": lambda context: context.hyperparameters.expert_count == 8,
    "falcon": lambda context: context.hyperparameters.architecture == "falcon",
    "imatrix": lambda context: context.has_imatrix,
    "no imatrix": lambda context: not context.has_imatrix,
}

Rule = tuple[str, ...]
"""A type, followed by the keys of the `CONDITIONS` that must all be true for a tensor to get it."""


class Recipe(NamedTuple):
    """A named assignment of types to tensor roles.

    Attributes:
        name: The recipe's name, such as "Q4_K_M".
        file_type: Its value of `general.file_type` in GGUF, or None if it has none.
        default: The type of the matrices that match no rule, or None if every tensor keeps its type.
        rules: The rules for each role. The first matching rule applies.
        needs_imatrix: Whether the recipe requires an imatrix or a calibration.
    """

    name: str
    file_type: int | None
    default: str | None
    rules: dict[TensorRole, list[Rule]]
    needs_imatrix: bool = False

    def select_type(self, role: TensorRole, context: RuleContext) -> str | None:
        """Return the type of the first rule for `role` that matches `context`, or else `default`.

        In a 70B model, a value projection gets Q5_K in place of Q3_K or Q4_K.
        """
        rules = self.rules.get(role, [])
        type = next((type for type, *keys in rules if all(CONDITIONS[key](context) for key in keys)), self.default)
        if role is TensorRole.VALUE and context.hyperparameters.is_70b and type in ("Q3_K", "Q4_K"):
            return "Q5_K"
        return type


def _make_recipe(
    name: str, file_type: int, default: str, *, needs_imatrix: bool = False, **rules: list[Rule]
) -> Recipe:
    """Create a recipe from `rules`, keyed by role, and the rules common to llama-quantize's packed recipes."""
    common_rules: dict[TensorRole, list[Rule]] = {
        TensorRole.OUTPUT: [("Q8_0", "falcon"), ("Q8_0" if default == "Q8_0" else "Q6_K",)],
        TensorRole.KEY: [("Q8_0", "eight experts")],
        TensorRole.VALUE: [("Q8_0", "eight experts"), *rules.pop("attn_v", [])],
    }
    rules_by_role = {TensorRole(role): role_rules for role, role_rules in rules.items()}
    return Recipe(name, file_type, default, rules_by_role | common_rules, needs_imatrix)


def _make_attn_output_rules(default: str, otherwise: str, *, falcon: str = "", experts: str = "Q5_K") -> list[Rule]:
    return [(falcon or default, "falcon"), (experts, "eight experts"), (otherwise,)]


def _make_iq4_recipe(name: str, file_type: int) -> Recipe:
    return _make_recipe(
        name, file_type, name,
        attn_v=[("Q5_K", "gqa >= 4")],
        attn_output=_make_attn_output_rules(name, name),
        ffn_down=[("Q5_K", "first eighth", "no imatrix")],
    )  # fmt: skip


# fmt: off
RECIPES = {recipe.name: recipe for recipe in [
    _make_recipe("Q2_K", 10, "Q2_K",
        attn_v=[("Q4_K", "gqa >= 4"), ("Q3_K",)],
        attn_output=_make_attn_output_rules("Q2_K", "Q3_K"),
        ffn_down=[("Q3_K",)]),
    _make_recipe("Q2_K_S", 21, "Q2_K", needs_imatrix=True,
        attn_v=[("Q4_K", "gqa >= 4")],
        ffn_down=[("Q4_K", "first eighth")]),
    _make_recipe("Q3_K_S", 11, "Q3_K",
        attn_output=_make_attn_output_rules("Q3_K", "Q3_K")),
    _make_recipe("Q3_K_M", 12, "Q3_K",
        attn_v=[("Q5_K", "first two"), ("Q4_K",)],
        attn_output=_make_attn_output_rules("Q3_K", "Q4_K"),
        ffn_down=[("Q5_K", "first sixteenth"), ("Q4_K", "more bits"), ("Q3_K", "falcon"), ("Q4_K",)]),
    _make_recipe("Q3_K_L", 13, "Q3_K",
        attn_v=[("Q5_K",)],
        attn_output=_make_attn_output_rules("Q3_K", "Q5_K", falcon="Q4_K", experts="Q3_K"),
        ffn_down=[("Q4_K", "falcon"), ("Q5_K",)]),
    _make_recipe("Q4_K_S", 14, "Q4_K",
        attn_v=[("Q5_K", "first four")],
        attn_output=_make_attn_output_rules("Q4_K", "Q4_K"),
        ffn_down=[("Q4_K", "falcon"), ("Q5_K", "first eighth")]),
    _make_recipe("Q4_K_M", 15, "Q4_K",
        attn_v=[("Q6_K", "more bits")],
        attn_output=_make_attn_output_rules("Q4_K", "Q4_K"),
        ffn_down=[("Q6_K", "first sixteenth"), ("Q5_K", "falcon", "more bits"), ("Q6_K", "more bits")]),
    _make_recipe("Q5_K_S", 16, "Q5_K"),
    _make_recipe("Q5_K_M", 17, "Q5_K", attn_v=[("Q6_K", "more bits")], ffn_down=[("Q6_K", "more bits")]),
    _make_recipe("Q6_K", 18, "Q6_K"),
    _make_recipe("Q8_0", 7, "Q8_0"),
    _make_recipe("Q4_0", 2, "Q4_0", ffn_down=[("Q4_1", "first eighth", "imatrix")]),
    _make_recipe("Q4_1", 3, "Q4_1"),
    _make_recipe("Q5_0", 8, "Q5_0", ffn_down=[("Q5_1", "first eighth", "imatrix")]),
    _make_recipe("Q5_1", 9, "Q5_1"),
    _make_iq4_recipe("IQ4_NL", 25),
    _make_iq4_recipe("IQ4_XS", 30),
    Recipe("NUQ", None, "NUQ", {TensorRole.OUTPUT: [("Q6_K",)]}),
    Recipe("SFP", None, "SFP", {}),
    Recipe("F16", 1, "F16", {}),
    Recipe("BF16", 32, "BF16", {}),
    Recipe("F32", 0, "F32", {}),
    Recipe("COPY", None, None, {}),
]}
# fmt: on

FALLBACK_TYPES = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "IQ4_XS": "IQ4_NL"}
"""For row lengths that are not multiples of 256: a format with blocks of 32 that is at least as accurate."""

COPIED_PATTERNS = {
    "glm5-next": (
        r"hc_|indexer\.(attn_q_b|attn_k|proj)|indexer_compressor_(gate|ape)"
        r"|(ssm_[fg]_[ab]|ssm_beta|attn_kv_a_mqa|attn_[kv]_b)\.weight"
    )
}
"""For each architecture, a pattern for further tensors that are not quantized."""
Q8_0_PATTERNS = {"glm5-next": r"attn_q_[ab]|nextn\.eh_proj"}
"""For each architecture, a pattern for the tensors that are Q8_0 in every packed recipe."""

_ALIASES = {f"Q{bits}_K": f"Q{bits}_K_M" for bits in (3, 4, 5)} | {
    str(recipe.file_type): name for name, recipe in RECIPES.items() if recipe.file_type is not None
}
_UNSUPPORTED_FILE_TYPES = {
    "IQ2_XXS": 19, "IQ2_XS": 20, "IQ3_XS": 22, "IQ3_XXS": 23, "IQ1_S": 24, "IQ3_S": 26, "IQ3_M": 27, "IQ2_S": 28,
    "IQ2_M": 29, "IQ1_M": 31, "TQ1_0": 36, "TQ2_0": 37, "MXFP4": 38, "MXFP4_MOE": 38, "NVFP4": 39,
    "Q1_0": 40, "Q2_0": 41,
}  # fmt: skip
"""The names and numbers of the llama.cpp recipes and types that nuqcodec does not implement."""


def _find_unsupported_name(name_or_number: str) -> str | None:
    key = name_or_number.upper()
    return next((name for name, number in _UNSUPPORTED_FILE_TYPES.items() if key in (name, str(number))), None)


def is_recipe_name(name: str) -> bool:
    """Return whether `name` is the name or number of a recipe, including llama-quantize's unsupported ones."""
    return name.upper() in RECIPES or name.upper() in _ALIASES or bool(_find_unsupported_name(name))


def _make_lookup_error(name: str, kind: str, valid_names: tuple[str, ...]) -> ValueError:
    if unsupported_name := _find_unsupported_name(name):
        cause = f"llama.cpp's {unsupported_name} is not supported"
    elif name.upper() in Format.__members__:
        cause = f"{name!r} is for activations, not weights"
    else:
        cause = f"{name!r} is not a {kind}"
    return ValueError(f"{cause}; the {kind}s are {', '.join(valid_names)}")


def find_recipe(name: str) -> Recipe:
    """Look up a recipe.

    Args:
        name: The recipe's name or alias in any case, or its llama-quantize number.

    Returns:
        The recipe.

    Raises:
        ValueError: The recipe is unknown or unsupported.
    """
    name = str(name)
    if (recipe := RECIPES.get(_ALIASES.get(name.upper(), name.upper()))) is None:
        raise _make_lookup_error(name, "recipe", tuple(RECIPES))
    return recipe


def validate_weight_type(name: str) -> str:
    """Return `name` in upper case. Raise `ValueError` unless that is one of `WEIGHT_TYPES`."""
    if str(name).upper() not in WEIGHT_TYPES:
        raise _make_lookup_error(str(name), "tensor type", WEIGHT_TYPES)
    return name.upper()
