"""An entry's settings as rules ask for them: defaults filled in, and the user's files hashed."""

from npu_assets.config.entry import Entry
from npu_assets.config.settings import Variant
from npu_assets.flow.pins import Pinboard
from npu_assets.flow.recipes import boards, common, delivered, local

_BY_SOURCE: dict[str, type[common.Recipe]] = {
    "local": local.LocalRecipe,
    "hub_export": delivered.ExportRecipe,
    "hub_prebuilt": delivered.PrebuiltRecipe,
    "binaries": delivered.BinariesRecipe,
    "onnx": boards.OnnxRecipe,
    "litert": boards.LitertRecipe,
}


def recipe_of(variant: Variant[Entry], pins: Pinboard) -> common.Recipe:
    """It refuses an entry whose files are missing, or that cannot be built as it stands."""
    recipe = _BY_SOURCE[variant.entry.source](variant, pins)
    recipe.read_entry()
    return recipe
