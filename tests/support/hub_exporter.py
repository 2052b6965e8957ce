"""A stand-in for `qai-hub-models export`, which needs gated weights and 80 GB.

Like release 0.65.0 it uploads each part, submits every compile job through the real client, waits,
links, and downloads into a folder of the same name. The uploads hold no model.

    python hub_exporter.py PARTS MODEL --device ...

$STOP_AFTER_JOBS makes it fail once it has submitted so many.
"""

import argparse
import json
import os
import sys
import tempfile
from itertools import product
from pathlib import Path

import qai_hub as hub


def arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", type=int)
    parser.add_argument("model")
    parser.add_argument("--checkpoint", choices=["DEFAULT_W4A16"], required=True)
    for name in ("runtime", "device", "context-lengths", "sequence-lengths", "output-dir"):
        parser.add_argument(f"--{name}", required=True)
    for stage in ("compile", "link", "inference"):
        parser.add_argument(f"--{stage}-options", default="--qairt_version 2.50")
    parser.add_argument("--skip-profiling", action="store_true", required=True)
    return parser.parse_args()


def counted(job, submitted=[]):  # noqa: B006
    submitted.append(job)
    if str(len(submitted)) == os.environ.get("STOP_AFTER_JOBS"):
        sys.exit("IndexError: list index out of range")
    return job


def target_of(job):
    assert job.wait().success, f"Job failed for {job.name}: {job.url}"
    return job.get_target_model()


def main():
    args = arguments()
    hub.Job._polling_interval = 0.1
    device, name = hub.Device(args.device), f"{args.model}_w4a16"
    parts = {f"part{i}_of_{args.parts}": f"{i}_of_{args.parts}" for i in range(1, args.parts + 1)}
    source = Path(tempfile.mkdtemp(), "part.onnx")
    source.write_bytes(b"weights")
    uploads = {part: hub.upload_model(str(source)) for part in parts}
    compiles = {part: [] for part in parts}
    for context, (part, place) in product(args.context_lengths.split(","), parts.items()):
        for window in map(int, args.sequence_lengths.split(",")):
            graph = f"{'token' if window == 1 else 'prompt'}_ar{window}_cl{context}"
            print(f"Optimizing model {part} to run on-device")
            job = hub.submit_compile_job(
                model=uploads[part],
                input_specs={"input_ids": ((1, window), "int32")},
                device=device,
                name=f"{name}_{part}",
                options=f"--target_runtime qnn_dlc {args.compile_options} --quantize_io"
                f" --qnn_options context_enable_graphs={graph}_{place}",
            )
            compiles[part].append(counted(job))
    compiled = {part: list(map(target_of, jobs)) for part, jobs in compiles.items()}
    links = {}
    for part, models in compiled.items():
        print(f"Linking {part} to context binary")
        links[part] = counted(
            hub.submit_link_job(models, device, f"{name}_{part}", args.link_options)
        )
    linked = {part: target_of(job) for part, job in links.items()}
    folder = Path(args.output_dir, f"{args.model}-{args.runtime}-w4a16-qualcomm_snapdragon_x_elite")
    folder.mkdir(parents=True)
    binaries = [Path(model.download(str(folder / part))).name for part, model in linked.items()]
    genie = {"dialog": {"engine": {"model": {"binary": {"ctx-bins": binaries}}}}}
    (folder / "genie_config.json").write_text(json.dumps(genie))
    (folder / "metadata.json").write_text(json.dumps({"model_id": args.model}))
    (folder / "sample_prompt.txt").write_text("What is gravity?")
    print(f"{name} was saved to {folder}\n")


if __name__ == "__main__":
    main()
