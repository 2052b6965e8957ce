"""An entry's settings as rules ask for them: defaults filled in, and the user's files hashed."""

from npu_assets.config.entry import Entry
from npu_assets.config.settings import Variant
from npu_assets.flow.pins import Pinboard
from npu_assets.flow.recipes.boards import LitertRecipe, OnnxRecipe
from npu_assets.flow.recipes.common import Recipe
from npu_assets.flow.recipes.delivered import BinariesRecipe, ExportRecipe, PrebuiltRecipe
from npu_assets.flow.recipes.local import LocalRecipe

_BY_SOURCE: dict[str, type[Recipe]] = {
    "local": LocalRecipe,
    "hub_export": ExportRecipe,
    "hub_prebuilt": PrebuiltRecipe,
    "binaries": BinariesRecipe,
    "onnx": OnnxRecipe,
    "litert": LitertRecipe,
}


def recipe_of(variant: Variant[Entry], pins: Pinboard) -> Recipe:
    """It refuses an entry whose files are missing, or that cannot be built as it stands."""
    recipe = _BY_SOURCE[variant.entry.source](variant, pins)
    recipe.read_entry()
    return recipe
