"""Write a release's manifests, for Qualcomm's tool to read. Run it in that tool's environment.

python hub_manifests.py FOLDER MODEL RUNTIME CHIPSET URL
"""

import sys
from pathlib import Path


def main(root, model, runtime, chipset, url):
    from qai_hub_models_cli.proto import manifest_pb2, platform_pb2, release_assets_pb2

    asset = {"runtime": runtime, "precision": "PRECISION_W4A16", "chipset": chipset}
    entry = {"id": model, "manifest_urls": {"release_assets": "on disk"}}
    messages = {
        "manifest.pb": manifest_pb2.ReleaseManifest(platform_url="on disk", models=[entry]),
        "platform.pb": platform_pb2.PlatformInfo(chipsets=[{"name": chipset}]),
        f"models/{model}/release_assets.pb": release_assets_pb2.ModelReleaseAssets(
            model_id=model, assets=[{**asset, "download_url": url}]
        ),
    }
    for name, message in messages.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_bytes(message.SerializeToString())


if __name__ == "__main__":
    main(*sys.argv[1:])
