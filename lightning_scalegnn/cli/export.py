"""`scalegnn export`: a sharded checkpoint becomes the plain module's."""

import argparse

from lightning_scalegnn.embedding.checkpoint import export_checkpoint


def main(args: list[str]) -> None:
    parser = argparse.ArgumentParser("scalegnn export", description="Write a sharded checkpoint as one plain file.")
    parser.add_argument("folder", metavar="CHECKPOINT", help="the sharded checkpoint's folder")
    parser.add_argument("out", metavar="OUT", help="the file to write")
    parser.add_argument("--weights-only", action="store_true", help="leave out the optimizers' state")
    options = parser.parse_args(args)
    export_checkpoint(options.folder, options.out, options.weights_only)
    print(f"Wrote {options.out}.")
