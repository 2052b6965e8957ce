"""Print the JSON schema of the config, for editors."""

import argparse
import json

from npu_assets.config.settings import json_schema


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare nothing, since the command takes no arguments."""


def run(args: argparse.Namespace) -> int:
    """Print the schema, with each setting's description."""
    print(json.dumps(json_schema(), indent=2))
    return 0
